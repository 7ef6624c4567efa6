INITIAL_WEIGHTS: dict[tuple[bool, int], tuple[list[float], list[float], list[float]]]

from typing_extensions import disjoint_base

@disjoint_base
class Blend: ...

@disjoint_base
class Mixture:
    pool_weights: list[list[list[float]]]
    @property
    def weights(self) -> list[list[float]]: ...
    def reset(self) -> None: ...

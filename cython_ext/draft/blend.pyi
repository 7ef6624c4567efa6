from typing_extensions import disjoint_base

@disjoint_base
class Blend: ...

@disjoint_base
class Mixture:
    def reset(self) -> None: ...

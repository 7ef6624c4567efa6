from typing_extensions import disjoint_base

@disjoint_base
class Ranker: ...

@disjoint_base
class Guesses: ...

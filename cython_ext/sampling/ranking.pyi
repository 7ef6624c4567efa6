from typing_extensions import disjoint_base

from draftmesh.cython_ext.draft.guesses import Ranker

@disjoint_base
class SamplerRanker(Ranker):
    def __new__(
        cls,
        *,
        temperature: float = 0,
        seed: int = 0,
        sample_index: int = 0,
        top_k: int = 0,
        top_p: float = 1,
        min_p: float = 0,
        top_n_sigma: float = 0,
    ) -> SamplerRanker:
        """Takes the request's sampling settings, with a `temperature` of 0 if it is greedy."""

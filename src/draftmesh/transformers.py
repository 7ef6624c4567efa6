"""Top-n-sigma for transformers' `generate`, which docs/reference/sampling.md describes."""

import math

import torch
from transformers import LogitsProcessor

__all__ = ["TopNSigmaLogitsProcessor"]


class TopNSigmaLogitsProcessor(LogitsProcessor):
    """Keeps the tokens within `n` population deviations of a row's largest logit, counting finite logits only."""

    def __init__(self, n: float) -> None:
        if not 0 < n < math.inf:
            raise ValueError(f"`n` must be a positive, finite number, not {n}.")
        self.n = n

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        gaps = scores.float() - scores.amax(-1, keepdim=True)  # [batch, vocabulary]
        finite = gaps.where(gaps.isfinite(), torch.nan)
        sigma = (finite - finite.nanmean(-1, keepdim=True)).square().nanmean(-1, keepdim=True).sqrt()
        return scores.masked_fill(gaps < -self.n * sigma, -math.inf)

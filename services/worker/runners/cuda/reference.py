"""`Kernels` in plain float32 torch, for one sequence and without a cache.

The self-check compares the Triton kernels with it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from draftmesh.services.worker.models.kernels import HeadWeights, Kernels
from draftmesh.services.worker.models.rope import identity_table, rope_table
from draftmesh.services.worker.runners.cuda.kernels import to_tensor
from draftmesh.services.worker.weights.base import Weight
from draftmesh.shared.model_files.architecture.config import DecoderConfig
from draftmesh.shared.model_files.architecture.specs import AttentionSpec

Affine = tuple[Tensor, Tensor | None]


class TorchKernels(Kernels[Tensor, Affine, Tensor]):
    def __init__(
        self,
        config: DecoderConfig,
        tokens: list[int],
        device: torch.device,
        dtype: torch.dtype,
        rope_divisors: NDArray[Any] | None = None,
    ) -> None:
        """The operands of products are rounded to `dtype`, as the kernels' are, so that a small fault stands out."""
        self._dtype = dtype
        self._config, self._tokens, self._device, self._rope_divisors = config, tokens, device, rope_divisors

    def load_vector(self, values: NDArray[Any]) -> Tensor:
        return to_tensor(values).to(self._device, torch.float32)

    def load_matrix(self, weights: Sequence[Weight], bias: NDArray[Any] | None = None) -> Affine:
        matrix = torch.cat([self.load_vector(weight.values()) for weight in weights])
        return matrix, None if bias is None else self.load_vector(bias)

    def load_gated_matrix(self, gate: Weight, up: Weight) -> Affine:
        return self.load_matrix([gate, up])

    def embed(self, table: Affine) -> Tensor:
        return self._rounded(table[0][self._tokens])

    def rms_norm(self, x: Tensor, scale: Tensor) -> Tensor:
        return x * (x.square().mean(-1, keepdim=True) + self._config.rms_norm_eps).rsqrt() * scale

    def linear(self, x: Tensor, weight: Affine) -> Tensor:
        return torch.nn.functional.linear(self._rounded(x), self._rounded(weight[0]), weight[1])

    def add_linear(self, residual: Tensor, x: Tensor, weight: Affine) -> None:
        residual += self.linear(x, weight)

    def gated_linear(self, x: Tensor, weight: Affine) -> Tensor:
        gate, up = self.linear(x, weight).chunk(2, -1)
        return torch.nn.functional.silu(gate) * up

    def attention(self, qkv: Tensor, layer: int, spec: AttentionSpec, heads: HeadWeights[Tensor]) -> Tensor:
        length, dim, query_heads = len(qkv), spec.head_dim, self._config.num_attention_heads
        table = (
            rope_table(spec.rope, dim, range(length), length, self._rope_divisors)
            if spec.rope
            else identity_table(dim, length)
        )
        cos, sin = self.load_vector(table).chunk(2, -1)

        def rotated(x: Tensor, norm: Tensor | None) -> Tensor:
            low, high = (x if norm is None else self.rms_norm(x, norm)).chunk(2, -1)
            return self._rounded(torch.cat([low * cos - high * sin, high * cos + low * sin], -1))

        by_head = qkv.view(length, -1, dim).transpose(0, 1)
        queries, *shared = torch.split(by_head, [query_heads, spec.kv_heads, spec.kv_heads])
        keys, values = (x.repeat_interleave(query_heads // spec.kv_heads, 0) for x in shared)
        scores = rotated(queries, heads.query_norm) @ rotated(keys, heads.key_norm).mT * (spec.scale or dim**-0.5)
        positions = torch.arange(length, device=self._device)
        distances = positions[:, None] - positions
        scores.masked_fill_((distances < 0) | (distances >= (spec.window or length)), -torch.inf)
        return (scores.softmax(-1) @ self._rounded(values)).transpose(0, 1).flatten(1)

    def keep(self, x: Tensor, layer: int) -> Tensor:
        return x.clone()

    def output_rows(self, *xs: Tensor) -> tuple[Tensor, ...]:
        return xs

    def _rounded(self, x: Tensor) -> Tensor:
        return x.to(self._dtype).float()

"""Real models' shapes, with random weights that transformers and our kernels share."""

from typing import Any

import torch
import transformers
from ml_dtypes import bfloat16

from draftmesh.services.worker.models.families import read_config
from draftmesh.services.worker.weights.base import Weight, WeightFiles

SHAPES = {
    "llama-3.1-8b": {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 131072,
    },
    "qwen3-0.6b": {
        "model_type": "qwen3",
        "vocab_size": 151936,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 40960,
        "tie_word_embeddings": True,
    },
}
TOY = SHAPES["qwen3-0.6b"] | {
    "vocab_size": 260,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
}


class RandomWeights(WeightFiles):
    """A transformers model whose parameters our kernels can load."""

    def __init__(self, shape: dict[str, Any], device: torch.device, dtype: torch.dtype) -> None:
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(**shape)
        with device:
            self.network = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
        self._parameters = dict(self.network.named_parameters())
        self.config = read_config(config.to_dict())

    def __contains__(self, name: str) -> bool:
        return name in self._parameters

    def read(self, name: str, *shape: int) -> Weight:
        tensor = self.network.get_parameter(name).detach().cpu()
        is_bfloat16 = tensor.dtype == torch.bfloat16
        return Weight.of(tensor.view(torch.int16).numpy().view(bfloat16) if is_bfloat16 else tensor.numpy())

    def step_bytes(self) -> int:
        """Returns the bytes of weights that every step reads.

        The embedding is left out, because a step reads only one row of it.
        """
        return sum(p.nbytes for p in self.network.model.layers.parameters()) + self.network.lm_head.weight.nbytes

    def prefill_operations(self, tokens: int) -> int:
        """Counts the operations that prefill really does. After its attention, the last layer computes only one row."""
        config, layers = self.config, self.network.model.layers
        skipped = [layers[-1].self_attn.o_proj, layers[-1].mlp]
        weights = sum(p.numel() for p in layers.parameters()) - sum(p.numel() for m in skipped for p in m.parameters())
        return 2 * tokens * (weights + len(layers) * config.num_attention_heads * config.head_dim * tokens)

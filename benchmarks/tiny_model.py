"""A random Llama that the whole mesh can serve, for loads and tests in which the model is not the point."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_CONTROLS = ["<|pad|>", "<|im_start|>", "<|im_end|>"]
_TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
_LAYERS, _HEADS, _KV_HEADS, _HEAD_DIM = 2, 6, 2, 16


def write_tiny_model(folder: Path, hidden: int = 72, intermediate: int = 100) -> Path:
    """Writes the model into `folder`. Its tokens are bytes, so most of its text is broken UTF-8."""
    pieces = _CONTROLS + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_CONTROLS)
    tokenizer.save(str(folder / "tokenizer.json"))
    chat = {"chat_template": _TURNS + "<|im_start|>assistant\n", "eos_token": _CONTROLS[2]}
    (folder / "tokenizer_config.json").write_text(json.dumps(chat))
    config = {
        "model_type": "llama",
        "vocab_size": len(pieces),
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": _LAYERS,
        "num_attention_heads": _HEADS,
        "num_key_value_heads": _KV_HEADS,
        "head_dim": _HEAD_DIM,
        "max_position_embeddings": 8192,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    (folder / "config.json").write_text(json.dumps(config))
    rng = np.random.default_rng(0)
    weights = {
        f"{name}.weight": (rng.normal(1, 0.2, shape) if len(shape) == 1 else rng.normal(0, 0.1, shape))
        for name, shape in _shapes(len(pieces), hidden, intermediate).items()
    }
    save_file({name: w.astype(ml_dtypes.bfloat16) for name, w in weights.items()}, folder / "model.safetensors")
    return folder


def _shapes(vocab_size: int, hidden: int, intermediate: int) -> dict[str, tuple[int, ...]]:
    layer = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (_HEADS * _HEAD_DIM, hidden),
        "self_attn.k_proj": (_KV_HEADS * _HEAD_DIM, hidden),
        "self_attn.v_proj": (_KV_HEADS * _HEAD_DIM, hidden),
        "self_attn.o_proj": (hidden, _HEADS * _HEAD_DIM),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (intermediate, hidden),
        "mlp.up_proj": (intermediate, hidden),
        "mlp.down_proj": (hidden, intermediate),
    }
    ends = {"model.embed_tokens": (vocab_size, hidden), "model.norm": (hidden,), "lm_head": (vocab_size, hidden)}
    return ends | {f"model.layers.{i}.{name}": shape for i in range(_LAYERS) for name, shape in layer.items()}

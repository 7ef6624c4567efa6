"""An encoder's tensors, however its family and its file format name them."""

import re
from dataclasses import dataclass

from draftmesh.services.worker.weights.base import WeightFiles
from draftmesh.services.worker.weights.gguf import GgufWeights
from draftmesh.services.worker.weights.safetensors import SafetensorsWeights
from draftmesh.shared.model_files.architecture.encoder import EncoderConfig
from draftmesh.shared.model_files.base import ModelFiles
from draftmesh.shared.model_task import ClassifierHead


@dataclass(frozen=True, kw_only=True)
class EncoderNames:
    """The names of modules. Those after `layer` are relative to a layer."""

    words: str = "embeddings.word_embeddings"
    types: str = "embeddings.token_type_embeddings"
    positions: str = "embeddings.position_embeddings"
    embedding_norm: str
    layer: str
    fused_qkv: str
    separate_qkv: tuple[str, str, str] = ("attention.self.query", "attention.self.key", "attention.self.value")
    attention_output: str
    attention_norm: str
    gate: str
    up: str
    down: str
    output_norm: str


_BERT = EncoderNames(
    embedding_norm="embeddings.LayerNorm",
    layer="encoder.layer",
    fused_qkv="attention.self.qkv",
    attention_output="attention.output.dense",
    attention_norm="attention.output.LayerNorm",
    gate="intermediate.gate",
    up="intermediate.dense",
    down="output.dense",
    output_norm="output.LayerNorm",
)
_NOMIC_BERT = EncoderNames(
    embedding_norm="emb_ln",
    layer="encoder.layers",
    fused_qkv="attn.Wqkv",
    attention_output="attn.out_proj",
    attention_norm="norm1",
    gate="mlp.fc12",
    up="mlp.fc11",
    down="mlp.fc2",
    output_norm="norm2",
)
_GGUF = EncoderNames(
    words="token_embd",
    types="token_types",
    positions="position_embd",
    embedding_norm="token_embd_norm",
    layer="blk",
    fused_qkv="attn_qkv",
    separate_qkv=("attn_q", "attn_k", "attn_v"),
    attention_output="attn_output",
    attention_norm="attn_output_norm",
    gate="ffn_gate",
    up="ffn_up",
    down="ffn_down",
    output_norm="layer_output_norm",
)

_BASE_MODEL = re.compile(r"^(bert|roberta|nomic_bert)\.")
# These are buffers that old versions of transformers saved, and the heads of pre-training.
_UNUSED = re.compile(r"embeddings\.(position|token_type)_ids$|cls\.(predictions|seq_relationship)\.|lm_head\.")
_UNUSED_NAME = "(unused)"


def open_encoder_weights(files: ModelFiles, config: EncoderConfig) -> tuple[WeightFiles, EncoderNames]:
    if files.gguf_tensors is not None:
        return GgufWeights(files), _GGUF
    weight_files = SafetensorsWeights(files.weight_paths, _base_model_name)
    weight_files.discard(_UNUSED_NAME)
    # sentence-transformers pools the hidden states itself, and XLM-RoBERTa's classifier has a square layer of its own.
    if not isinstance(files.encoder.head, ClassifierHead) or "classifier.dense.weight" in weight_files:
        for parameter in "weight", "bias":
            weight_files.discard(f"pooler.dense.{parameter}")
    return weight_files, _NOMIC_BERT if config.rope else _BERT


def _base_model_name(stored: str) -> str:
    name = _BASE_MODEL.sub("", stored)
    if _UNUSED.match(name):
        return _UNUSED_NAME
    # The first BERTs came from TensorFlow, with its names for a norm's parameters.
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")

"""What a GGUF says of an embedding or reranking model.

The format has no keys for normalizing, for prompts, or for a length shorter than the model's positions. So vectors are
normalized, as llama.cpp and Ollama do, and inputs may be as long as `context_length`.
"""

from collections.abc import Collection

from draftmesh.errors import DraftmeshError
from draftmesh.shared.model_files.base import ModelFiles
from draftmesh.shared.model_files.encoders import (
    DECODER_TYPE,
    QWEN3_PAIR_PROMPT,
    pair_template,
    sizes,
    task_by_name,
    yes_or_no,
)
from draftmesh.shared.model_files.families import GGUF_ARCHITECTURES
from draftmesh.shared.model_files.gguf_header import GgufHeader
from draftmesh.shared.model_files.gguf_keys import ArchitectureKeys
from draftmesh.shared.model_task import ClassifierHead, EncoderSpec, LogitHead, Pooling, Task

_POOLINGS: dict[int | None, Pooling] = {1: "mean", 2: "cls", 3: "last"}
_RANK = 4
_POOLER, _CLASSIFIER = "cls.weight", "cls.output.weight"


def gguf_task(header: GgufHeader, tensor_names: Collection[str]) -> Task:
    name = str(header.metadata.get("general.architecture"))
    pooling = header.metadata.get(f"{name}.pooling_type")
    if pooling == _RANK or _POOLER in tensor_names or _CLASSIFIER in tensor_names:
        return "rerank"
    if pooling or (name in GGUF_ARCHITECTURES and GGUF_ARCHITECTURES[name].is_encoder):
        return "embed"
    return _task_by_name(header) if name == DECODER_TYPE else "generate"


def gguf_encoder(files: ModelFiles, keys: ArchitectureKeys) -> EncoderSpec:
    width, max_length = sizes(files)
    if files.task == "rerank" and keys.architecture == DECODER_TYPE:
        prompt = keys.header.get("tokenizer.chat_template.rerank", str) or QWEN3_PAIR_PROMPT
        head, template = _decoder_head(files, keys), files.given_chat_template or pair_template(prompt)
        return EncoderSpec(pooling="last", max_length=max_length, width=1, head=head, pair_template=template)
    if files.task == "rerank":
        return EncoderSpec(pooling="cls", max_length=max_length, width=1, head=_encoder_head(keys))
    if dense := [name for name in keys.tensors if name.startswith("dense_")]:
        raise DraftmeshError(f"{files.path} has a Dense module ({dense[0]}), which is not supported in a GGUF.")
    if not (pooling := _POOLINGS.get(keys.get("pooling_type", int))):
        raise DraftmeshError(
            f"{files.path} does not say how to pool ({keys.architecture}.pooling_type), and a guess would give wrong "
            "vectors; convert the model again, from a folder that has its modules.json and 1_Pooling."
        )
    if _task_by_name(keys.header) == "embed" and not (
        keys.header.get("tokenizer.ggml.add_eos_token", bool) and files.named_tokens.get("eos_token") != "<|im_end|>"
    ):
        raise DraftmeshError(
            f"{files.path} does not end its inputs with <|endoftext|> (tokenizer.ggml.add_eos_token), at which "
            "Qwen3-Embedding pools; convert the model again with a current llama.cpp."
        )
    normalize = keys.get("normalize_embeddings", bool) is not False  # Ollama's converter writes this key.
    return EncoderSpec(pooling=pooling, max_length=max_length, width=width, normalize=normalize)


def _task_by_name(header: GgufHeader) -> Task:
    return task_by_name(*(str(header.metadata.get(f"general.{key}")) for key in ("name", "basename")))


def _encoder_head(keys: ArchitectureKeys) -> ClassifierHead:
    path = keys.header.path
    if _CLASSIFIER not in keys.tensors:
        raise DraftmeshError(
            f"{path} is a reranker without its classifier ({_CLASSIFIER}); use the model's safetensors."
        )
    if _POOLER not in keys.tensors:
        raise DraftmeshError(
            f"{path} is a reranker whose converter dropped its pooler (the tensor {_POOLER}), so its scores would be "
            "wrong; use the model's safetensors."
        )
    if (labels := _labels(keys)) != 1:
        raise DraftmeshError(f"{path} is a classifier with {labels} labels, and a reranker has one.")
    return ClassifierHead(has_pooler=True)


def _decoder_head(files: ModelFiles, keys: ArchitectureKeys) -> ClassifierHead | LogitHead:
    if _CLASSIFIER not in keys.tensors:  # Older converters took Qwen3's reranker for a chat model, and kept it whole.
        return yes_or_no(files)
    if _labels(keys) != 2 or keys.get("classifier.output_labels", list[str]) != ["yes", "no"]:
        keys.refuse("labels other than 'yes' and 'no'", "classifier.output_labels")
    return ClassifierHead(has_pooler=False, labels=2)


def _labels(keys: ArchitectureKeys) -> int:
    shape = keys.tensors[_CLASSIFIER].shape
    return shape[0] if len(shape) > 1 else 1

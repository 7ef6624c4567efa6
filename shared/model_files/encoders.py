"""What the readers of embedding and reranking models share, whatever the file format."""

import json
import re
from pathlib import Path
from typing import Any

import msgspec

from draftmesh.errors import DraftmeshError
from draftmesh.shared.model_files.architecture.encoder import EncoderConfig
from draftmesh.shared.model_files.base import ModelFiles
from draftmesh.shared.model_files.families import ENCODER_CONFIGS
from draftmesh.shared.model_task import LogitHead, Task

DECODER_TYPE = "qwen3"
"""The one decoder that embeds and reranks. Those of other families often drop the causal mask, without saying so."""

QWEN3_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
QWEN3_PAIR_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    f"<|im_start|>user\n<Instruct>: {QWEN3_INSTRUCTION}\n<Query>: {{query}}\n<Document>: {{document}}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
"""The prompt that Qwen3's rerankers were trained on, in the form in which a GGUF states it."""

_QWEN3_NAME = re.compile(r"qwen3[-_ ]?(embedding|reranker)", re.IGNORECASE)


def task_by_name(*names: str) -> Task:
    """Recognizes Qwen3's embedding and reranking models, whose first releases are chat models in all but name."""
    found = _QWEN3_NAME.search("\n".join(names))
    return "generate" if not found else "embed" if found[1].lower() == "embedding" else "rerank"


def encoder_config(config: dict[str, Any], path: Path) -> EncoderConfig | None:
    """Parses the configuration of an embedding or reranking model. Returns None for a decoder that can be one."""
    if (model_type := str(config.get("model_type"))) == DECODER_TYPE:
        return None
    if not (family := ENCODER_CONFIGS.get(model_type)):
        raise DraftmeshError(
            f"{path} has the model_type {model_type!r}, and a model for embeddings or reranking must have one of "
            f"{', '.join([*ENCODER_CONFIGS, DECODER_TYPE])}."
        )
    try:
        return msgspec.convert(family.normalize(config), family)
    except (msgspec.ValidationError, ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise DraftmeshError(f"The configuration of {path} is not supported: {error}.") from None


def sizes(files: ModelFiles) -> tuple[int, int]:
    """Returns the width of the hidden states, and the most tokens that the model has positions for."""
    if encoder := encoder_config(files.config, files.path):
        return encoder.hidden_size, encoder.max_length
    width, length = files.config.get("hidden_size"), files.config.get("max_position_embeddings")
    if not (isinstance(width, int) and isinstance(length, int) and min(width, length) > 0):
        raise DraftmeshError(f"The configuration of {files.path} lacks hidden_size or max_position_embeddings.")
    return width, length


def yes_or_no(files: ModelFiles) -> LogitHead:
    tokenizer = files.tokenizer(control_tokens=False)
    yes, no = tokenizer.token_to_id("yes"), tokenizer.token_to_id("no")
    if yes is None or no is None:
        raise DraftmeshError(f"{files.path} reranks by the tokens 'yes' and 'no', but its vocabulary lacks them.")
    return LogitHead(true_token_id=yes, false_token_id=no)


def pair_template(prompt: str) -> str:
    """Turns a prompt with `{query}` and `{document}` into an `EncoderSpec.pair_template`."""
    roles = {"{query}": "query", "{document}": "document", QWEN3_INSTRUCTION: "system"}

    def expression(part: str) -> str:
        literal = json.dumps(part, ensure_ascii=False)
        if part not in roles:
            return literal
        return f"messages | selectattr('role', 'eq', '{roles[part]}') | map(attribute='content') | first | d({literal})"

    parts = re.split(f"({'|'.join(map(re.escape, roles))})", prompt)
    return "".join(f"{{{{ {expression(part)} }}}}" for part in parts)

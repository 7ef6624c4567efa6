"""What the names of GGUF files tell: which are models, which are shards, and their quantization."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

_SHARD = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)
# Vision projectors, draft heads and the two halves of a model whose per-layer embeddings were split off are published
# beside models, in the same format. These are the names that llama.cpp's converter gives them.
_COMPANION = re.compile(r"mmproj|^(ple|no-ple)[-_.]", re.IGNORECASE)
_HEAD = re.compile(r"(mtp|dflash|dspark|eagle3)([-_.]|$)", re.IGNORECASE)
# Elsewhere in a path, these words can mark either a draft head or a whole model that includes one.
_POSSIBLE_COMPANION = re.compile(r"(^|[-_./])(mtp|dflash|dspark|eagle3|draft)[-_./]", re.IGNORECASE)
_QUANTIZATION = re.compile(r"[-._]([IT]?Q\d|B?F16|F32|(MX|NV)FP4)", re.IGNORECASE)
_DEFAULT_TAGS = ("Q4_K_M", "Q8_0")  # llama.cpp tries the same tags.


def shard_names(name: str) -> list[str]:
    """Returns the names of all shards of the model that `name` belongs to, in order."""
    if not (match := _SHARD.fullmatch(name)) or not int(match["count"]):
        return [name]
    numbers = range(1, int(match["count"]) + 1)
    return [f"{match['stem']}-{number:05}-of-{match['count']}{match['suffix']}" for number in numbers]


def model_names(names: Iterable[str], tag: str = "") -> list[str]:
    """Returns the first file of each GGUF model among `names`.

    Draft heads are returned in their place if there is no model, or if `tag` names a head and no model.
    """
    ggufs = (name for name in names if name.lower().endswith(".gguf") and not _is_hidden_or_companion(name))
    firsts = sorted({shard_names(name)[0] for name in ggufs})
    heads = [name for name in firsts if _HEAD.match(PurePosixPath(name).name)]
    models = [name for name in firsts if name not in heads]
    names_head = _HEAD.match(tag) and _choose(heads, tag) and not _choose(models, tag)
    return heads if names_head or not models else models


def choose_model(models: list[str], tag: str) -> str | None:
    """Chooses the model that `tag`, a quantization or a file's name, matches.

    Among several matches the shortest name wins, because it is likely the least modified variant.
    """
    certain = [name for name in models if not _POSSIBLE_COMPANION.search(name)]
    return _choose(certain, tag) or _choose(models, tag)


def _choose(models: list[str], tag: str) -> str | None:
    if not tag:
        return next(filter(None, (_choose(models, default) for default in _DEFAULT_TAGS)), min(models, default=None))
    whole_word = re.compile(rf"(^|[-./]){re.escape(tag)}([-.]|$)", re.IGNORECASE)
    return min(filter(whole_word.search, models), key=len, default=None)


def _is_hidden_or_companion(name: str) -> bool:
    file_name = PurePosixPath(name).name
    # A model's name may mention the importance matrix that it was made with, but then also has its quantization.
    is_importance_matrix = "imatrix" in file_name.lower() and not _QUANTIZATION.search(file_name)
    return file_name.startswith(".") or is_importance_matrix or bool(_COMPANION.search(file_name))

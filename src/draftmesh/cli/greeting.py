"""What `up` says once the mesh is ready."""

import json
import shlex
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from draftmesh.shared.store.base import OPERATOR, CorpusKey

_NAMED_MODELS = 3


def greeting(
    url: str,
    model_name: str,
    *,
    has_keys: bool,
    learn: bool,
    examples_in: Path | None,
    could_use_kernels: bool,
    stored: list[CorpusKey],
) -> str:
    """Builds the greeting. `stored` lists the corpora of every model, sorted by model.

    `examples_in` is where --train keeps its examples, or None without it.
    """
    question = "Write a Python function that checks if a number is prime."
    body = {"messages": [{"role": "user", "content": question}], "max_tokens": 128, "temperature": 0}
    key = ' -H "Authorization: Bearer $API_KEY"' if has_keys else ""
    learning = (
        "Answers are stored for later drafts, and survive a restart (--learn)."
        if learn
        else "Earlier answers speed up later ones until a restart; --learn keeps them."
    )
    training = [
        f"A head is trained from the answers in idle time (--train). Their hidden states are kept in {examples_in}, "
        "until `draftmesh heads delete`."
    ] * bool(examples_in)
    kernels = ["There is a GPU. --implementation fast turns on the experimental GPU kernels."] * could_use_kernels
    return (
        f"\ndraftmesh serves {model_name} at {url}/v1 (Ctrl-C stops it). Try:\n\n"
        f"  curl {url}/v1/chat/completions -H 'Content-Type: application/json'{key} \\\n"
        f"    -d {shlex.quote(json.dumps(body))}\n\n"
        f"or watch it draft at {url}/playground\n\n"
    ) + "".join(f"{line}\n" for line in (learning, *training, *kernels, *_other_models(model_name, stored)))


def _other_models(served: str, stored: list[CorpusKey]) -> Iterator[str]:
    others = [(model, list(keys)) for model, keys in groupby(stored, lambda key: key.model_name) if model != served]
    for model, keys in others[:_NAMED_MODELS]:
        names = [repr(key.name) for key in keys if key.tenant == OPERATOR]
        names += [f"{len(keys) - len(names)} of tenants"] * (len(names) < len(keys))
        yield f"The store holds corpora for {model}, which this model does not draft from: {', '.join(names)}."
    if len(others) > _NAMED_MODELS:
        yield f"Further models with corpora: {len(others) - _NAMED_MODELS}."
    if others:
        yield "To use them, ingest their files again with this --model."

"""What `up` says once the mesh is ready."""

import json
import shlex
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from draftmesh.shared.launcher_api import Offer
from draftmesh.shared.memory import in_gib
from draftmesh.shared.model_task import Task
from draftmesh.shared.prefix_folder import DiskCacheSettings
from draftmesh.shared.store.base import LEARNED, OPERATOR, CorpusKey, Manifest, is_shared_with_tenants

_NAMED_MODELS, _NAMED_CORPORA = 3, 8
_QUESTION = "Write a Python function that checks if a number is prime."
_EXAMPLES: dict[Task, tuple[str, dict[str, Any]]] = {
    "generate": (
        "chat/completions",
        {"messages": [{"role": "user", "content": _QUESTION}], "max_tokens": 128, "temperature": 0},
    ),
    "embed": ("embeddings", {"input": "A prime number has exactly two divisors."}),
    "rerank": ("rerank", {"query": "What is a prime?", "documents": ["It rains.", "A number with two divisors."]}),
}


def greeting(
    url: str,
    offers: Sequence[Offer],
    *,
    has_keys: bool,
    learn: bool,
    examples_in: Path | None,
    could_use_kernels: bool,
    stored: list[CorpusKey],
    corpora: Sequence[Manifest] = (),
    has_tenants: bool = False,
    disk: DiskCacheSettings = DiskCacheSettings(),  # noqa: B008
) -> str:
    """Builds the greeting. `stored` lists the corpora of every model, sorted by model.

    `examples_in` is where --train keeps its examples, or None without it. `corpora` are those in use, sorted by key.
    """
    if not offers:
        return (
            f"\ndraftmesh listens at {url}/v1 (Ctrl-C stops it), but has no model. In another terminal, try:\n\n"
            "  draftmesh pull HuggingFaceTB/SmolLM2-360M-Instruct\n\n"
            "A model is offered as soon as it has been pulled. Or stop this, and name one: `draftmesh up MODEL`.\n"
        )
    shown = min(offers, key=lambda offer: list(_EXAMPLES).index(offer.task))
    route, body = _EXAMPLES[shown.task]
    body = body if len(offers) == 1 else {"model": shown.name} | body
    key = ' -H "Authorization: Bearer $API_KEY"' if has_keys else ""
    text = (
        f"\n{_models(url, offers)} Try:\n\n"
        f"  curl {url}/v1/{route} -H 'Content-Type: application/json'{key} \\\n"
        f"    -d {shlex.quote(json.dumps(body))}\n\n"
    )
    if shown.task != "generate":
        return text
    learning = (
        "Answers are stored for later drafts, and survive a restart (--learn)."
        if learn
        else "Earlier answers speed up later ones until a restart; --learn keeps them."
        if shown.stays
        else "Earlier answers speed up later ones until their model unloads; --learn keeps them."
    )
    training = [
        f"A head is trained from the answers in idle time (--train). Their hidden states are kept in {examples_in}, "
        "until `draftmesh heads delete`."
    ] * bool(examples_in)
    kernels = ["There is a GPU. --implementation fast turns on the experimental GPU kernels."] * could_use_kernels
    in_use = _corpora(corpora, names_models=len(offers) > 1, has_tenants=has_tenants)
    prompts = (
        f"Long prompts and their answers are kept in {disk.cache_dir}, up to {disk.disk_cache_gb:g} GiB, until "
        f"`draftmesh cache clear --cache-dir {shlex.quote(disk.cache_dir)}`."
        if disk.cache_dir
        else "A restart makes the model read long prompts again; --cache-dir FOLDER keeps them on disk."
    )
    notes = *in_use, prompts, learning, *training, *kernels, *_other_models({offer.name for offer in offers}, stored)
    return f"{text}or watch it draft at {url}/playground\n\n" + "".join(f"{line}\n" for line in notes)


def _models(url: str, offers: Sequence[Offer]) -> str:
    if len(offers) == 1 and offers[0].stays:
        context = f"\nIts context is {offers[0].context:,} tokens." if offers[0].context else ""
        return f"draftmesh serves {offers[0].name} at {url}/v1 (Ctrl-C stops it).{context}"
    rows = [("Model", "Task", "Context", "Memory")] + [
        (each.name, each.task, f"{each.context:,}" if each.context else "-", _memory(each)) for each in offers
    ]
    width = max(len(row[0]) for row in rows)
    table = "".join(f"  {name:{width}}  {task:8}  {context:>9}  {memory:>9}\n" for name, task, context, memory in rows)
    return (
        f"draftmesh serves at {url}/v1 (Ctrl-C stops it):\n\n{table}\n"
        "A model loads when it is asked for, and unloads after --idle-unload-s or to make room. `draftmesh ps` shows\n"
        "what is loaded."
    )


def _memory(offer: Offer) -> str:
    return in_gib(offer.memory_bytes) if offer.memory_bytes else "-" if offer.stays else "too much"


def _corpora(corpora: Sequence[Manifest], *, names_models: bool, has_tenants: bool) -> Iterator[str]:
    """The names of tenants' corpora are their own, so those are only counted."""
    for model, group in groupby(corpora, lambda each: each.key.model_name):
        manifests, subject = list(group), model if names_models else "It"
        own = [each for each in manifests if each.key.tenant == OPERATOR]
        names = _first([f"{each.key.name!r} ({each.tokens:,} tokens)" for each in own])
        names += [f"{len(manifests) - len(own)} of tenants"] * (has_tenants and len(own) < len(manifests))
        if names:
            yield f"{subject} drafts from these corpora: {', '.join(names)}."
        private = [each.key.name for each in own if not is_shared_with_tenants(each) and each.key.name != LEARNED]
        if has_tenants and private:
            yield (
                f"With keys, no tenant drafts from {', '.join(_first(list(map(repr, private))))}; only the admin does. "
                "Start with --shared to share each --corpus, or see `draftmesh corpora share`."
            )


def _first(names: list[str]) -> list[str]:
    return names[:_NAMED_CORPORA] + [f"{len(names) - _NAMED_CORPORA} more"] * (len(names) > _NAMED_CORPORA)


def _other_models(served: Collection[str], stored: list[CorpusKey]) -> Iterator[str]:
    others = [(model, list(keys)) for model, keys in groupby(stored, lambda key: key.model_name) if model not in served]
    subject, remedy = "this model does not draft", "this --model"
    if len(served) > 1:
        subject, remedy = "these models do not draft", "one of these as --model"
    for model, keys in others[:_NAMED_MODELS]:
        names = [repr(key.name) for key in keys if key.tenant == OPERATOR]
        names += [f"{len(keys) - len(names)} of tenants"] * (len(names) < len(keys))
        yield f"The store holds corpora for {model}, which {subject} from: {', '.join(names)}."
    if len(others) > _NAMED_MODELS:
        yield f"Further models with corpora: {len(others) - _NAMED_MODELS}."
    if others:
        yield f"To use them, ingest their files again with {remedy}."

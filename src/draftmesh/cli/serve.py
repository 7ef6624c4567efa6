"""The commands that run the gateway, a worker or the kv-index."""

import os
from typing import Annotated

from cyclopts import Parameter

from draftmesh.cli.sglang import NO_FLAGS, SglangFlags
from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.settings import GatewaySettings
from draftmesh.services.kv_index.settings import KvIndexSettings
from draftmesh.services.worker.settings import WorkerSettings
from draftmesh.shared.service import limit_free_memory, run_service
from draftmesh.shared.settings import checked


def gateway(*, settings: Annotated[GatewaySettings | None, Parameter(name="*")] = None) -> None:
    settings = checked(settings or GatewaySettings())
    # The gateway encodes one text at a time, so handing that to the tokenizer's thread pool only adds a wait.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    limit_free_memory()  # Threads read the tokenizers, which are dropped again when their models unload.
    from draftmesh.services.gateway.app import create_app

    run_service("gateway", settings, lambda: create_app(settings), has_keys=settings.has_keys)


def worker(*, settings: Annotated[WorkerSettings, Parameter(name="*")], sglang: SglangFlags = NO_FLAGS) -> None:
    if sglang.speculative_ngram_external_corpus_path or sglang.speculative_ngram_external_corpus_max_tokens:
        raise DraftmeshError("A worker takes its corpora from the store; load them with `draftmesh ingest` or `up`.")
    settings = checked(sglang.applied_to(settings))
    from draftmesh.services.worker.app import create_app

    run_service("worker", settings, lambda: create_app(settings))


def kv_index(*, settings: Annotated[KvIndexSettings | None, Parameter(name="*")] = None) -> None:
    settings = checked(settings or KvIndexSettings())
    from draftmesh.services.kv_index.app import create_app

    run_service("kv-index", settings, lambda: create_app(settings))

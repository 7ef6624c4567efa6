"""`draftmesh up`: the whole mesh on one machine."""

import asyncio
import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Annotated

import msgspec
from cyclopts import Parameter

from draftmesh.cli.console import LogFormat, MeshConsole
from draftmesh.cli.greeting import greeting
from draftmesh.cli.sglang import NO_FLAGS, SglangFlags
from draftmesh.cli.supervisor import Child, supervise
from draftmesh.cli.up_corpora import publish_corpora
from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.keys import load_keys
from draftmesh.services.gateway.request_log import open_private
from draftmesh.services.gateway.settings import ApiSettings, GatewaySettings
from draftmesh.services.ingest.settings import BuildSettings, IngestSettings, LearnSettings, UploadSettings
from draftmesh.services.ingest.sources import InputSettings
from draftmesh.services.kv_index.feed import Feed
from draftmesh.services.kv_index.settings import BlockIndexSettings, KvIndexSettings
from draftmesh.services.worker.draft.draft_model import open_draft_model
from draftmesh.services.worker.runners.gpus import devices_of, gpu_count
from draftmesh.services.worker.runners.select import require_servable
from draftmesh.services.worker.settings import EngineSettings, WorkerSettings
from draftmesh.shared.engines import parse_engines, pod_of
from draftmesh.shared.model_files import open_model
from draftmesh.shared.model_files.identity import weights_id
from draftmesh.shared.secret import MeshSecret
from draftmesh.shared.service import listen, refuse_exposure
from draftmesh.shared.settings import ListenSettings, ServiceStoreSettings, Settings, checked
from draftmesh.shared.store import open_store
from draftmesh.shared.store.base import CorpusKey

_LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class _ModelFirst:
    """As the last base class, it makes the model the first field, which may then be given without its flag."""

    model: str


@dataclass(frozen=True, kw_only=True)
class UpSettings(
    ApiSettings,
    EngineSettings,
    InputSettings,
    BuildSettings,
    ServiceStoreSettings,
    LearnSettings,
    UploadSettings,
    BlockIndexSettings,
    ListenSettings,
    _ModelFirst,
):
    model: Annotated[str, Parameter(alias="--model-path")] = field(kw_only=False)
    """A Hugging Face id (owner/repo, or owner/repo:Q4_K_M for a GGUF), a GGUF file, or a model's folder."""
    corpus: Annotated[tuple[Path, ...], Parameter(show_default=False)] = ()
    """A file, folder or glob to draft from, or NAME=PATH to name it; repeat the flag for several."""
    watch: bool = False
    """Build each --corpus again whenever its files change."""
    shared: bool = False
    """Let every tenant draft from each --corpus, and so probe its text."""
    workers: Annotated[int, msgspec.Meta(ge=0)] = 1
    """How many workers to run; 0 needs --engine. Each takes a GPU, or a share of the cores."""
    log_format: LogFormat = "text"
    """A readable line for each request, the services' own JSON lines, or warnings alone."""


def up(settings: Annotated[UpSettings, Parameter(name="*")], *, sglang: SglangFlags = NO_FLAGS) -> int:
    settings = checked(sglang.applied_to(settings))
    if path := sglang.speculative_ngram_external_corpus_path:
        settings = replace(settings, corpus=(*settings.corpus, path))
    _engine_feeds(settings)
    if not settings.workers and not settings.engine:
        raise DraftmeshError("--workers 0 needs --engine, or nothing could generate.")
    refuse_exposure(settings, has_keys=load_keys(settings) is not None)
    if settings.request_log:
        os.close(open_private(settings.request_log))
    # The quick checks come first, and the ports stay claimed through the slow steps.
    with ExitStack() as claims:
        addresses = [(settings.host, settings.port), *[(_LOOPBACK, 0)] * (2 + 3 * settings.workers)]
        ports = [claims.enter_context(listen(*address)).getsockname()[1] for address in addresses]
        secret, stored = asyncio.run(_check_store(settings))
        check = partial(require_servable, settings=settings) if settings.workers else None
        if settings.corpus:  # A corpus needs the tokenizer, and a GGUF's comes with its weights.
            open_model(settings.model, check=check)
        watchers = publish_corpora(settings)
        files = open_model(settings.model, weights=settings.workers > 0, check=check)
        if settings.draft_model and settings.workers:
            settings = replace(settings, draft_model=str(open_draft_model(settings.draft_model, files).path))
        weights = weights_id(files, settings.quantize, settings.data_path) if settings.workers else None
        tokenizer = files.tokenizer_fingerprint if settings.workers else None
        devices = devices_of(settings.workers, files, settings)
    settings = replace(settings, model=str(files.path), served_model_name=settings.model_name, mesh_secret=secret)
    console = MeshConsole(settings.log_format)
    services = child_settings(settings, *ports, weights=weights, tokenizer=tokenizer, devices=devices)
    children = [Child(*service, console) for service in services]

    def on_ready() -> None:
        facts = {"has_keys": settings.has_keys, "learn": settings.learn}
        is_default = settings.workers > 0 and settings.implementation == "auto" and settings.device != "cpu"
        facts["could_use_kernels"] = is_default and gpu_count() > 0
        print(greeting(children[0].url, settings.model_name, stored=stored, **facts), flush=True)
        for watcher in watchers:
            watcher.start()

    return asyncio.run(supervise(children, console, on_ready))


async def _check_store(settings: UpSettings) -> tuple[str, list[CorpusKey]]:
    """Gives the mesh's secret and all corpora. Fails for a store that is down, which the services would wait for."""
    secret = MeshSecret(settings)
    async with open_store(settings) as store:
        await store.workers(settings.model_name)
        with suppress(DraftmeshError):  # It is full or read-only, and has none yet.
            await secret.refresh(store)
        with suppress(DraftmeshError):  # Redis may not let this user scan.
            return secret.value, await store.every_key()
    return secret.value, []


def child_settings(
    settings: UpSettings,
    gateway_port: int,
    ingest_port: int,
    kv_index_port: int,
    *worker_ports: int,
    weights: str | None = None,
    tokenizer: str | None = None,
    devices: Sequence[str | None] = (),
) -> list[tuple[str, ListenSettings]]:
    """The commands to run, the gateway first, each with the fields of `settings` that it knows.

    A worker takes three ports. Left to pick those for KV events itself, it could take a slower sibling's.
    """
    if settings.threads is None and settings.workers > 1:
        settings = replace(settings, threads=max(1, settings.thread_count // settings.workers))
    urls = {"ingest_url": f"http://{_LOOPBACK}:{ingest_port}", "kv_index_url": f"http://{_LOOPBACK}:{kv_index_port}"}
    feeds = _engine_feeds(settings)
    workers = [
        _derive(
            WorkerSettings,
            settings,
            host=_LOOPBACK,
            port=port,
            kv_events_port=events,
            kv_replay_port=replay,
            private_kv_events=True,
            weights_id=weights,
            tokenizer_fingerprint=tokenizer,
            device=devices[index] if devices else settings.device,
        )
        for index, (port, events, replay) in enumerate(
            zip(worker_ports[::3], worker_ports[1::3], worker_ports[2::3], strict=True)
        )
    ]
    own = {"worker_url": tuple(f"http://{_LOOPBACK}:{worker.port}" for worker in workers), "weights_id": weights}
    return [
        ("gateway", _derive(GatewaySettings, settings, port=gateway_port, **urls, **own)),
        ("ingest-server", _derive(IngestSettings, settings, host=_LOOPBACK, port=ingest_port)),
        ("kv-index", _derive(KvIndexSettings, settings, host=_LOOPBACK, port=kv_index_port, connect=feeds)),
        *(("worker", worker) for worker in workers),
    ]


def _engine_feeds(settings: UpSettings) -> tuple[str, ...]:
    """Values of --connect, under the names that the gateway will ask for. Raises if one is malformed."""
    return tuple(
        str(replace(Feed.parse(engine.events), pod=pod_of(engine.url), model=settings.model_name))
        for engine in parse_engines(settings.engine)
        if engine.events
    )


def _derive(kind: type[Settings], settings: UpSettings, **overrides: object) -> Settings:
    values = asdict(settings) | overrides
    return kind(**{each.name: values[each.name] for each in fields(kind) if each.name in values})

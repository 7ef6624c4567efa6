"""The settings of a mesh, and those of each service that follow from them."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Annotated

import msgspec
from cyclopts import Parameter

from draftmesh.mesh.console import LogFormat
from draftmesh.services.gateway.settings import ApiSettings, GatewaySettings
from draftmesh.services.ingest.settings import BuildSettings, IngestSettings, LearnSettings, UploadSettings
from draftmesh.services.ingest.sources import InputSettings
from draftmesh.services.kv_index.feed import Feed
from draftmesh.services.kv_index.settings import BlockIndexSettings, KvIndexSettings
from draftmesh.services.worker.settings import EngineSettings, WorkerSettings
from draftmesh.shared.external_backends import parse_backends, pod_of
from draftmesh.shared.settings import ListenSettings, ServiceStoreSettings, Settings

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class _ModelFirst:
    """Listed as the last base class, this makes `model` the first field, so that it can be given without its flag."""

    model: str


@dataclass(frozen=True, kw_only=True)
class MeshSettings(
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
    """What to print: a readable line for each request, the services' own JSON lines, or only warnings."""


def child_settings(
    settings: MeshSettings,
    gateway_port: int,
    ingest_port: int,
    kv_index_port: int,
    *worker_ports: int,
    weights: str | None = None,
    tokenizer: str | None = None,
    devices: Sequence[str | None] = (),
) -> list[tuple[str, ListenSettings]]:
    """Returns the command and the settings of each service, the gateway first.

    Each worker gets three ports: for HTTP, for KV events and for their replay. If a worker picked the last two itself,
    it could take a port that is meant for a worker that starts more slowly.
    """
    if settings.threads is None and settings.workers > 1:
        settings = replace(settings, threads=max(1, settings.thread_count // settings.workers))
    urls = {"ingest_url": f"http://{LOOPBACK}:{ingest_port}", "kv_index_url": f"http://{LOOPBACK}:{kv_index_port}"}
    feeds = backend_feeds(settings)
    workers = [
        _derive(
            WorkerSettings,
            settings,
            host=LOOPBACK,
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
    own = {"worker_url": tuple(f"http://{LOOPBACK}:{worker.port}" for worker in workers), "weights_id": weights}
    return [
        ("gateway", _derive(GatewaySettings, settings, port=gateway_port, **urls, **own)),
        ("ingest-server", _derive(IngestSettings, settings, host=LOOPBACK, port=ingest_port)),
        ("kv-index", _derive(KvIndexSettings, settings, host=LOOPBACK, port=kv_index_port, connect=feeds)),
        *(("worker", worker) for worker in workers),
    ]


def backend_feeds(settings: MeshSettings) -> tuple[str, ...]:
    """Returns the kv-index's --connect for each external backend, with the pod name that the gateway asks for."""
    return tuple(
        str(replace(Feed.parse(backend.events), pod=pod_of(backend.url), model=settings.model_name))
        for backend in parse_backends(settings.engine)
        if backend.events
    )


def _derive(kind: type[Settings], settings: MeshSettings, **overrides: object) -> Settings:
    values = asdict(settings) | overrides
    return kind(**{each.name: values[each.name] for each in fields(kind) if each.name in values})

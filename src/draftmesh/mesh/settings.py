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
from draftmesh.shared.prefix_folder import DiskCacheSettings
from draftmesh.shared.settings import ListenSettings, ServiceStoreSettings, Settings

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class _ModelFirst:
    """Listed as the last base class, this makes `model` the first field, so that it can be given without its flag."""

    model: str = ""


@dataclass(frozen=True, kw_only=True)
class MeshSettings(
    ApiSettings,
    DiskCacheSettings,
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
    model: Annotated[str, Parameter(alias="--model-path")] = field(default="", kw_only=False)
    """A model to serve, if none is given as an argument."""
    idle_unload_s: Annotated[float, msgspec.Meta(ge=-1, le=1e9)] | None = None
    """Unload a model after this long without a request; -1 means never. By default 300, but a single model stays."""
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
    launcher_url: str | None = None,
) -> list[tuple[str, ListenSettings]]:
    """Returns the command and the settings of each service for a single model that stays, the gateway first.

    Each worker gets three ports: for HTTP, for KV events and for their replay. If a worker picked the last two itself,
    it could take a port that is meant for a worker that starts more slowly.
    """
    workers = [
        replace(
            worker_settings(settings, devices[index] if devices else settings.device),
            port=port,
            kv_events_port=events,
            kv_replay_port=replay,
            weights_id=weights,
            tokenizer_fingerprint=tokenizer,
        )
        for index, (port, events, replay) in enumerate(
            zip(worker_ports[::3], worker_ports[1::3], worker_ports[2::3], strict=True)
        )
    ]
    services = common_services(
        settings,
        gateway_port,
        ingest_port,
        kv_index_port,
        backend_feeds(settings),
        launcher_url=launcher_url,
        worker_url=tuple(loopback_url(worker.port) for worker in workers),
        weights_id=weights,
    )
    return [*services, *(("worker", worker) for worker in workers)]


def common_services(
    settings: MeshSettings,
    gateway_port: int,
    ingest_port: int,
    kv_index_port: int | None,
    feeds: tuple[str, ...],
    **for_gateway: object,
) -> list[tuple[str, ListenSettings]]:
    """Returns the command and the settings of each service that all models share, the gateway first."""
    urls = {"ingest_url": loopback_url(ingest_port), "kv_index_url": kv_index_port and loopback_url(kv_index_port)}
    services: list[tuple[str, ListenSettings]] = [
        ("gateway", _derive(GatewaySettings, settings, port=gateway_port, **urls, **for_gateway)),
        ("ingest-server", _derive(IngestSettings, settings, host=LOOPBACK, port=ingest_port)),
    ]
    if kv_index_port is not None:
        kv_index = _derive(KvIndexSettings, settings, host=LOOPBACK, port=kv_index_port, connect=feeds)
        services.append(("kv-index", kv_index))
    return services


def worker_settings(settings: MeshSettings, device: str | None) -> WorkerSettings:
    """Returns the settings of one of a model's workers, which picks its own ports."""
    if settings.threads is None and settings.workers > 1:
        settings = replace(settings, threads=max(1, settings.thread_count // settings.workers))
    return _derive(WorkerSettings, settings, host=LOOPBACK, port=0, private_kv_events=True, device=device)


def loopback_url(port: int) -> str:
    return f"http://{LOOPBACK}:{port}"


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

"""The routes that list and describe models, and the refusals of those that would manage them."""

import asyncio
import hashlib
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import ClassVar, Generic, TypeVar
from weakref import WeakKeyDictionary

import msgspec
import structlog
from aiohttp import web
from msgspec import Struct

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.api.body import find_model, read_fields
from draftmesh.services.gateway.api.fields import ModelRequest
from draftmesh.services.gateway.api.ollama.description import (
    Architecture,
    Prompting,
    read_architecture,
    read_prompting,
)
from draftmesh.services.gateway.api.ollama.keep_alive import FOREVER_S
from draftmesh.services.gateway.api.ollama.options import DEFAULT_SAMPLING
from draftmesh.services.gateway.api.state import MODELS
from draftmesh.services.gateway.served_model import ServedModel
from draftmesh.services.gateway.served_models import ServedModels
from draftmesh.shared.model_files.base import ModelFiles
from draftmesh.shared.responses import json_response
from draftmesh.shared.service import release_free_memory

Facts = TypeVar("Facts")

API_VERSION = "0.24.0"
"""The release of Ollama whose API this is. Clients compare it with the oldest that they work with."""
# Continue turns infill on if the template holds ".Suffix". This is a comment in Jinja, so the template stays valid.
_INFILL_NOTE = "{# /api/generate fills the gap between .Prompt and .Suffix. #}"
_PULL = "run `draftmesh pull MODEL` on the server, or serve one of Ollama's downloads as `ollama:NAME:TAG`"
_CREATE = "give the model's file to `draftmesh up`, with its name and --chat-template in a table of --config"
MANAGEMENT = {
    ("POST", "/api/pull"): f"A request never downloads a model; {_PULL}.",
    ("POST", "/api/create"): f"A request cannot create a model; {_CREATE}.",
    ("POST", "/api/blobs/{name}"): f"A request cannot upload a model; {_CREATE}.",
    ("POST", "/api/copy"): "A request cannot copy a model; name it with `draftmesh up --served-model-name NAME`.",
    ("POST", "/api/push"): "This server publishes no models; run `hf upload` or `ollama push` on the model's files.",
    ("DELETE", "/api/delete"): "A request cannot delete a model; run `draftmesh rm MODEL` on the server.",
}

log = structlog.get_logger()
routes = web.RouteTableDef()


class OllamaVersion(Struct):
    version: str


class OllamaDetails(Struct, kw_only=True):
    """Describes the model's files, before any --quantize."""

    parent_model: str = ""
    format: str
    family: str
    families: list[str]
    parameter_size: str
    quantization_level: str


class OllamaModel(Struct, kw_only=True):
    """`digest` changes when the files do, but is no checksum of them."""

    name: str
    model: str
    modified_at: datetime
    size: int
    digest: str
    details: OllamaDetails


class OllamaLoadedModel(OllamaModel, kw_only=True):
    """`size` is the model's share of the memory budget, or else the size of its files.

    `size_vram` only says where the model runs: it equals `size` on a GPU, and is 0 otherwise.
    """

    expires_at: datetime
    context_length: int
    size_vram: int


class OllamaModels(Struct):
    models: list[OllamaModel]


class OllamaLoadedModels(Struct):
    models: list[OllamaLoadedModel]


class OllamaShowRequest(ModelRequest, frozen=True, kw_only=True):
    """`name` is the older word for `model`."""

    any_content_type: ClassVar = True

    name: str = ""
    verbose: bool = False
    options: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)


class OllamaModelInfo(Struct, kw_only=True):
    """The context in `model_info` and `parameters` is the one that is served, which may be below the trained one."""

    modelfile: str = ""
    parameters: str
    template: str
    system: str
    details: OllamaDetails
    model_info: dict[str, str | int]
    capabilities: list[str]
    modified_at: datetime


class _Remembered(Generic[Facts]):
    """What `read` finds in each model's files, which are read again only when they have changed."""

    def __init__(self, read: Callable[[ModelFiles], Facts], unknown: Facts) -> None:
        self._read, self._unknown = read, unknown
        self._found = WeakKeyDictionary[ServedModel, tuple[str, Facts]]()

    async def of(self, model: ServedModel) -> Facts:
        digest = _digest(model)
        if model not in self._found or self._found[model][0] != digest:
            try:
                self._found[model] = digest, await asyncio.to_thread(lambda: self._read(model.files))
            except (DraftmeshError, OSError, msgspec.DecodeError) as error:  # The message has paths, so it is not sent.
                log.warning("cannot describe a model", model=model.name, cause=str(error))
                return self._unknown
            release_free_memory()  # A GGUF's header holds the vocabulary.
        return self._found[model][1]


_ARCHITECTURES = _Remembered(read_architecture, Architecture())
_PROMPTINGS = _Remembered(read_prompting, Prompting())


@routes.get("/api/version")
async def version(request: web.Request) -> web.Response:
    return json_response(OllamaVersion(API_VERSION))


@routes.get("/api/tags")
async def list_offered(request: web.Request) -> web.Response:
    await (models := request.app[MODELS]).refresh()
    return json_response(OllamaModels([await _entry(model, models) for model in models]))


@routes.get("/api/ps")
async def list_loaded(request: web.Request) -> web.Response:
    await (models := request.app[MODELS]).refresh()
    loaded = []
    for model in models:
        if (status := model.status()).state == "loaded":
            entry = await _entry(model, models)
            entry.size = status.memory_bytes or entry.size
            # Ollama's CLI shows a model whose date has passed as stopping, but a long answer keeps it loaded.
            expires_at = _date(max(status.expires, time.time() + 1) if status.expires else time.time() + FOREVER_S)
            context = status.context_length or 0
            fields = msgspec.structs.asdict(entry)
            is_on_gpu = any("/cuda/" in info.fingerprint for info in model.pool.worker_infos())
            loaded.append(
                OllamaLoadedModel(
                    **fields, expires_at=expires_at, context_length=context, size_vram=entry.size * is_on_gpu
                )
            )
    return json_response(OllamaLoadedModels(loaded))


@routes.post("/api/show")
async def show(request: web.Request) -> web.Response:
    body = await read_fields(request, OllamaShowRequest)
    model = await find_model(request, body.model or body.name or None)
    built, prompting, status = await _ARCHITECTURES.of(model), await _PROMPTINGS.of(model), model.status()
    context = status.context_length or built.trained_context
    info: dict[str, str | int | None] = {
        "general.architecture": built.family,
        "general.parameter_count": built.parameters,
        f"{built.family}.context_length": context,
        f"{built.family}.embedding_length": built.width,
        f"{built.family}.block_count": built.layers,
    }
    sampling = DEFAULT_SAMPLING | prompting.sampling_defaults if model.task == "generate" else {}
    parameters = {"num_ctx": context} | {name.replace("repetition", "repeat"): v for name, v in sampling.items()}
    return json_response(
        OllamaModelInfo(
            parameters="\n".join(f"{name:30} {value}" for name, value in parameters.items() if value is not None),
            template=_INFILL_NOTE * prompting.can_infill + prompting.chat_template,
            system=prompting.system,
            details=_details(built),
            model_info={key: value for key, value in info.items() if value},
            capabilities=_capabilities(model, prompting),
            modified_at=_date(status.modified),
        )
    )


async def refuse_management(request: web.Request) -> web.Response:
    assert request.match_info.route.resource
    raise DraftmeshError(MANAGEMENT[request.method, request.match_info.route.resource.canonical])


for _method, _path in MANAGEMENT:
    routes.route(_method, _path)(refuse_management)


def _tagged_name(model: ServedModel, models: ServedModels) -> str:
    """Returns the name as Ollama would list it, unless that could mean another model too.

    Clients look for their configured name in the list, and Open WebUI first adds `:latest` to one that has no tag.
    """
    name = model.name.removeprefix("ollama:")
    name = name if ":" in name else f"{name}:latest"
    return name if models.get(name) is model else model.name


async def _entry(model: ServedModel, models: ServedModels) -> OllamaModel:
    name, status = _tagged_name(model, models), model.status()
    return OllamaModel(
        name=name,
        model=name,
        modified_at=_date(status.modified),
        size=status.size_bytes or 0,
        digest=_digest(model),
        details=_details(await _ARCHITECTURES.of(model)),
    )


def _capabilities(model: ServedModel, prompting: Prompting) -> list[str]:
    """Any chat model can call tools, since those that its template does not show are described in the prompt."""
    able = {
        "completion": model.task == "generate",
        "tools": bool(prompting.chat_template),
        "insert": prompting.can_infill,
        "thinking": prompting.can_think,
        "embedding": model.task == "embed",
        "rerank": model.task == "rerank",
    }
    return [name for name, can in able.items() if can]


def _details(built: Architecture) -> OllamaDetails:
    size = f"{built.parameters / 1e9:.1f}B" if built.parameters >= 1e9 else f"{built.parameters / 1e6:.2f}M"
    return OllamaDetails(
        format=built.format,
        family=built.family,
        families=[built.family],
        parameter_size=size if built.parameters else "",
        quantization_level=built.quantization,
    )


def _digest(model: ServedModel) -> str:
    """The weights' own id is unknown until they have been read, and a digest must not change when the model loads."""
    status = model.status()
    return hashlib.sha256(msgspec.json.encode([model.name, status.size_bytes, status.modified])).hexdigest()


def _date(unix_s: float) -> datetime:
    return datetime.fromtimestamp(unix_s, UTC)

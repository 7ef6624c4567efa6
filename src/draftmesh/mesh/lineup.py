"""The models that a mesh is asked to serve, and which settings apply to which of them."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from draftmesh.errors import DraftmeshError
from draftmesh.mesh.settings import MeshSettings, backend_feeds
from draftmesh.services.ingest.sources import InputSettings
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.shared.model_task import Task
from draftmesh.shared.settings import checked

Tables = Mapping[str, Mapping[str, Any]]
"""For each model's name, the fields of `MeshSettings` that are its own. Its `model` is its name by default."""

PER_MODEL = frozenset(
    {each.name for kind in (EngineSettings, InputSettings) for each in fields(kind)} - {"memory_gb", "planned_cache_gb"}
    | {"model", "chat_template", "corpus", "watch", "shared", "workers", "engine", "idle_unload_s"}
)
"""The settings that each model may have for itself. The others belong to the gateway, the store or the whole mesh."""
_OF_ONE_MODEL = ("draft_model", "chat_template", "engine")
_OF_GENERATION = ("corpus", "watch", "draft_model", "chat_template", "engine", "train")
_DEFAULTS = MeshSettings()


@dataclass(frozen=True)
class Entry:
    settings: MeshSettings
    own: frozenset[str]
    """The settings that were given for this model alone. They apply or are refused; common ones apply if they can."""

    @property
    def name(self) -> str:
        return self.settings.model_name

    def settings_for(self, task: Task) -> MeshSettings:
        """Leaves out the common settings that only a model which generates can use."""
        if task == "generate":
            return self.settings
        for name in _OF_GENERATION:
            if name in self.own and getattr(self.settings, name):
                kind = "an embedding" if task == "embed" else "a reranking"
                raise DraftmeshError(f"{flag(name)} is for a model that generates text, and this is {kind} model.")
        return replace(self.settings, **{name: getattr(_DEFAULTS, name) for name in _OF_GENERATION})


def flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def lineup(settings: MeshSettings, tables: Tables) -> list[Entry]:
    """Returns the model of `settings`, if any, and those of the tables. No entry means whatever has been pulled."""
    tables = dict(tables)
    if settings.model in tables and not settings.served_model_name:
        tables = {settings.model: tables[settings.model]} | tables
    elif settings.model and settings.model_name in tables:
        raise DraftmeshError(f"Two models have the name {settings.model_name!r}: --model's, and a table's.")
    elif settings.model:
        tables = {settings.model_name: {"model": settings.model}} | tables
    elif settings.served_model_name:
        raise DraftmeshError(
            "--served-model-name names a single model. Give each of several a table, [models.NAME], in --config."
        )
    if len(tables) != 1:
        for name in _OF_ONE_MODEL:
            if getattr(settings, name):
                raise DraftmeshError(
                    f"{flag(name)} is for one model. Name just that one, or move the setting to the model's table, "
                    "[models.NAME], in --config."
                )
    entries = [_entry(settings, name, table, is_alone=len(tables) == 1) for name, table in tables.items()]
    if settings.watch and not any(each.corpus for each in (settings, *(entry.settings for entry in entries))):
        raise DraftmeshError("--watch follows the files of --corpus; name one.")
    if not entries:
        _check(settings)
    return entries


def pulled_entry(settings: MeshSettings, name: str, path: str) -> Entry:
    return Entry(replace(settings, model=path, served_model_name=name), frozenset())


def _entry(common: MeshSettings, name: str, table: Mapping[str, Any], *, is_alone: bool) -> Entry:
    if not name.strip():
        raise DraftmeshError("A model's name is empty.")
    try:
        for setting in table.keys() - PER_MODEL:
            raise DraftmeshError(f"{flag(setting)} applies to the whole mesh, and cannot be set for one model.")
        if not table.get("model", name).strip():
            raise DraftmeshError("The table's `model` is empty.")
        own = {"model": name, **table, "served_model_name": name, "corpus": (*common.corpus, *table.get("corpus", ()))}
        settings = checked(replace(common, **own))
        if table.get("watch") and not settings.corpus:
            raise DraftmeshError("--watch follows the files of --corpus; name one.")
        _check(settings)
    except DraftmeshError as error:
        raise error if is_alone else DraftmeshError(f"{name}: {error}") from None
    return Entry(settings, PER_MODEL if is_alone else frozenset(table))


def _check(settings: MeshSettings) -> None:
    backend_feeds(settings)  # Refuses a malformed --engine.
    if not settings.workers and not settings.engine:
        raise DraftmeshError("--workers 0 needs --engine, or nothing could generate.")
    if settings.train and not settings.workers:
        raise DraftmeshError("--train needs a worker, since an --engine gives no hidden states.")

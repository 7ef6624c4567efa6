"""The flags with which `corpora` and `heads` name a store or a server."""

from dataclasses import dataclass
from typing import Annotated

from cyclopts import Parameter

from draftmesh.corpus_files.building import refuse_key_without_url
from draftmesh.errors import DraftmeshError
from draftmesh.shared.settings import StoreSettings
from draftmesh.shared.store.base import OPERATOR


@dataclass(frozen=True, kw_only=True)
class StoreOrServerSettings(StoreSettings):
    model: str | None = None
    """The model, as given to the workers. Not needed for `list`, nor for a --url that has only one."""
    served_model_name: str | None = None
    """The model's name in the store; --model by default."""
    tenant: str = OPERATOR
    """The tenant to act for, without --url; the operator by default."""
    url: str | None = None
    """Ask this gateway or ingest service instead of the store."""
    api_key: str | None = None
    """The key for --url. A tenant's key acts for that tenant, and the admin key for the operator."""

    def __post_init__(self) -> None:
        refuse_key_without_url(self.api_key, self.url)
        if self.tenant and self.url:
            raise DraftmeshError("A server decides whose data it shows; name a tenant only without --url.")

    @property
    def names_model(self) -> bool:
        return bool(self.served_model_name or self.model)

    @property
    def place(self) -> str:
        """Where a listing has looked, to end a sentence."""
        if self.url:
            return f"at {self.url}"
        return f"for {self.model_name} in this store" if self.names_model else "in this store"

    @property
    def model_name(self) -> str:
        name = self.served_model_name or self.model or ""
        if not name and not self.url:
            raise DraftmeshError("Name the store's --model, or a server's --url.")
        return name


Settings = Annotated[StoreOrServerSettings, Parameter(name="*")]

"""Everything in the gateway that belongs to one model."""

from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager
from functools import partial

from aiohttp import ClientSession

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.backends.failover import RetryBudget
from draftmesh.services.gateway.backends.pool import Pool
from draftmesh.services.gateway.backends.vocabulary import Vocabulary
from draftmesh.services.gateway.generate import Generator
from draftmesh.services.gateway.generation.scopes import Scopes
from draftmesh.services.gateway.ingest_client import IngestClient
from draftmesh.services.gateway.learning import Learner
from draftmesh.services.gateway.metrics import Metrics
from draftmesh.services.gateway.output.token_bytes import TokenBytes
from draftmesh.services.gateway.prompt.encoder import PromptEncoder
from draftmesh.services.gateway.request_log import RequestLog
from draftmesh.services.gateway.settings import GatewaySettings
from draftmesh.services.gateway.stats import TenantStats
from draftmesh.shared.model_files import open_model
from draftmesh.shared.secret import MeshSecret
from draftmesh.shared.store.base import Store
from draftmesh.shared.tasks import repeating


class ServedModel:
    """A model's prompt encoder, its pool of backends, the generator that joins them, and its metrics.

    The mesh's secret, the ingest server and the tenants' statistics belong to the whole gateway, so they are handed in.
    """

    def __init__(
        self, settings: GatewaySettings, secret: MeshSecret, ingest: IngestClient | None, stats: TenantStats
    ) -> None:
        files = open_model(settings.model)
        fingerprint, retries = files.tokenizer_fingerprint, RetryBudget(settings.max_requests)
        self.name = settings.model_name
        self.encoder = PromptEncoder(files)
        tokenizer = self.encoder.tokenizer
        self.pool = Pool(settings, fingerprint, Vocabulary.of(tokenizer, files.end_token_ids), secret)
        self.metrics = Metrics(settings.metrics_prefix, self.name, self.pool, retries)
        self.generator = Generator(
            encoder=self.encoder,
            token_bytes=TokenBytes(tokenizer),
            sampling_defaults=files.sampling_defaults,
            scopes=Scopes(secret, settings.has_keys),
            pool=self.pool,
            retries=retries,
            metrics=self.metrics,
            learner=Learner(ingest if settings.learn else None, fingerprint),
            stats=stats,
            request_log=RequestLog(settings.request_log, tokenizer, files.end_token_ids),
        )

    @asynccontextmanager
    async def serving(self, store: Store, client: ClientSession) -> AsyncIterator[None]:
        """Runs the model's background tasks: finding and probing its backends, and passing on finished answers."""
        async with (
            # Workers are found in a loop of their own, so that a store that hangs does not hold up the probes.
            repeating("finding workers", partial(self.pool.discover, store), self.pool.poll_interval_s),
            self.pool.probing(),
            self.generator.learner.sending(client),
            self.generator.request_log.writing(),
        ):
            yield


class ServedModels:
    """A gateway's models. The first is the default, for a request that names none."""

    def __init__(self, models: Iterable[ServedModel]) -> None:
        self._by_name = {model.name: model for model in models}
        self.default = next(iter(self._by_name.values()))

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._by_name.values())

    def find(self, name: str | None) -> ServedModel:
        if name is None:
            return self.default
        if name not in self._by_name:
            message = f"The model {name!r:.200} is not served here; use {' or '.join(map(repr, self._by_name))}."
            raise DraftmeshError(message, status=404, param="model", code="model_not_found")
        return self._by_name[name]

"""What SGLang and vLLM backends share: token ids in as JSON, and out as server-sent events."""

import asyncio
import random
import secrets
from abc import abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Collection
from contextlib import aclosing, asynccontextmanager, suppress

import msgspec
import structlog
from aiohttp import ClientError, ClientResponse, ClientSession, ClientTimeout
from aiohttp.http_exceptions import HttpProcessingError

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.backends.base import Backend, BackendLostError, Steps
from draftmesh.services.gateway.backends.vocabulary import SAMPLE_TEXT, Vocabulary
from draftmesh.shared.store.base import OPERATOR
from draftmesh.shared.wire import GREEDY_BELOW, UNDRAFTED, FinishReason, GenerateRequest, Sampling, Step

# SGLang's health check waits for a step of the model, for up to 20 s.
_PROBE_TIMEOUT = ClientTimeout(total=25, sock_connect=5)
# An event can hold all of the prompt's ids (vLLM's first) or of the output's (SGLang's).
_BUFFER_BYTES = 8 << 20
_SALT_PROBE_TRIES = 9
_SALT_PROBE_TOKENS = 260  # This is longer than the largest KV page, so that a pod caches some of it.
_JOIN_CHECK_TIMEOUT_S = 120
_MOST_PRIORITY = 2**31 - 1  # Some front ends of these engines hold a priority in 32 bits.

log = structlog.get_logger()


class ExternalError(msgspec.Struct, frozen=True):
    message: str
    code: int | str | None = None


class _Refusal(msgspec.Struct, frozen=True):
    error: ExternalError


class _Card(msgspec.Struct, frozen=True):
    id: str
    max_model_len: int | None = None


class _Cards(msgspec.Struct, frozen=True):
    data: list[_Card]


class _Tokenized(msgspec.Struct, frozen=True):
    tokens: list[int]


def is_random(sampling: Sampling) -> bool:
    return sampling.temperature >= GREEDY_BELOW


def plain_step(tokens: list[int], finish_reason: FinishReason | None, cached_tokens: int = 0) -> Step:
    return Step(
        tokens=tokens, sources=[UNDRAFTED] * len(tokens), finish_reason=finish_reason, cached_tokens=cached_tokens
    )


def common_fields(request: GenerateRequest) -> dict[str, object]:
    """Returns the fields that SGLang and vLLM name alike.

    Each is sent, since they would fill a gap from generation_config.json.
    """
    sampling = request.sampling
    return {
        "temperature": sampling.temperature if is_random(sampling) else 0,
        "top_k": sampling.top_k or -1,
        "top_p": sampling.top_p,
        "min_p": sampling.min_p,
        "frequency_penalty": sampling.frequency_penalty,
        "presence_penalty": sampling.presence_penalty,
        "repetition_penalty": sampling.repetition_penalty,
        "logit_bias": sampling.logit_bias or None,
        "stop_token_ids": request.stop_token_ids,
        "ignore_eos": request.ignore_eos,
    }


def pod_priority(request: GenerateRequest) -> int:
    """A pod knows no tenants, so a tenant's priority may only lower its request there. Lower is sooner."""
    return max(-_MOST_PRIORITY if request.tenant == OPERATOR else 0, min(request.priority, _MOST_PRIORITY))


class ExternalBackend(Backend):
    generate_path: str

    def __init__(self, url: str, model_name: str, vocabulary: Vocabulary) -> None:
        super().__init__(url)
        self.vocab_size = vocabulary.size
        self._vocabulary = vocabulary
        self._honours_salt = False
        self._model_name = model_name

    @abstractmethod
    def _unsupported_fields(self, request: GenerateRequest) -> dict[str, bool]:
        """Maps fields of the API to whether this kind of backend would treat the request's value
        differently from a worker.
        """

    @abstractmethod
    def _body(self, request: GenerateRequest) -> dict[str, object]: ...

    @abstractmethod
    async def _learn_priorities(self, client: ClientSession) -> None:
        """Finds out whether the pod takes a priority, so that `_body` sends none that it would refuse."""

    @abstractmethod
    def _translate(self, events: AsyncIterator[bytes]) -> AsyncGenerator[Step, None]:
        """Turns the pod's events into steps. It ends after a step with a `finish_reason`, or raises."""

    def unsupported_field(self, request: GenerateRequest, defaulted: Collection[str] = ()) -> str | None:
        if request.grammar and not request.grammar.optional:
            return request.grammar.param
        sampling, sampled = request.sampling, is_random(request.sampling)
        needs = {
            "logprobs": request.logprobs is not None,
            "max_tokens": request.max_tokens == 0,
            "logits_processors": bool(sampling.logits_processors),
            "top_n_sigma": sampled and sampling.top_n_sigma > 0,
            "seed": sampled,
            "temperature": sampled and not 0.01 <= sampling.temperature <= 2,
            "cache_salt": bool(request.scope) and not self._honours_salt,
            "prediction": bool(request.prediction_ids),
            "corpora": bool(request.corpora),
            "speculation": not request.speculation,
            "output_ids": bool(request.output_ids),
        }
        needs |= self._unsupported_fields(request)
        return next((field for field, needed in needs.items() if needed and field not in defaulted), None)

    async def probe(self, client: ClientSession) -> None:
        try:
            async with client.get(f"{self.url}/v1/models", timeout=_PROBE_TIMEOUT) as response:
                listing = await response.read()
            async with client.get(f"{self.url}/health", timeout=_PROBE_TIMEOUT) as health:
                await health.read()
        except (ClientError, TimeoutError):
            self.give_up("does not answer")
            return
        try:
            lengths = {card.id: card.max_model_len for card in msgspec.json.decode(listing, type=_Cards).data}
        except msgspec.DecodeError:
            self.set_problem(f"answers /v1/models with HTTP {response.status} and no list of models")
            return
        if length := lengths.get(self._model_name):
            self.max_model_len = length
            if not health.ok:
                self.set_problem("fails its health check")
            elif self.problem:  # The pod is new, or is back and may have been restarted with other flags.
                self.set_problem(await self._check_on_join(client))
        else:
            self.set_problem(f"serves {list(lengths)}; give it and the gateway the same --served-model-name")

    async def _check_on_join(self, client: ClientSession) -> str | None:
        """Returns the reason why the pod must not be used, if there is one.

        It also finds out whether the pod honours `cache_salt`, and how it takes priorities.
        """
        body = {"model": self._model_name, "prompt": SAMPLE_TEXT, "add_special_tokens": False}
        try:
            async with asyncio.timeout(_JOIN_CHECK_TIMEOUT_S):
                async with client.post(f"{self.url}/tokenize", json=body) as response:
                    if not response.ok:
                        return f"answers /tokenize with HTTP {response.status}, so its tokenizer cannot be checked"
                    if (
                        msgspec.json.decode(await response.read(), type=_Tokenized).tokens
                        != self._vocabulary.sample_ids
                    ):
                        return "has another tokenizer; give it and the gateway the same --model"
                prompt = random.choices(self._vocabulary.sample_ids, k=min(_SALT_PROBE_TOKENS, self.max_model_len // 2))
                await self._learn_priorities(client)
                self._honours_salt = await self._keeps_salts_apart(client, prompt)
        except (ClientError, TimeoutError, msgspec.DecodeError, DraftmeshError, BackendLostError) as error:
            return f"fails the checks of its tokenizer and cache_salt ({str(error) or 'timeout'})"
        if not self._honours_salt:
            log.warning(f"{self.noun} ignores cache_salt, so it gets no tenant's or salted request", url=self.url)
        return None

    async def _keeps_salts_apart(self, client: ClientSession, prompt_ids: list[int]) -> bool:
        """Repeats a prompt until it is a cache hit, which may take a try for each rank, and then changes the salt."""
        first, second = (f"probe-{secrets.token_hex(16)}" for _ in range(2))
        for _ in range(_SALT_PROBE_TRIES):
            if await self._cached_tokens(client, prompt_ids, first):
                return not await self._cached_tokens(client, prompt_ids, second)
        log.warning(f"{self.noun} reports no cache hits, so its use of cache_salt cannot be checked", url=self.url)
        return True

    async def _cached_tokens(self, client: ClientSession, prompt_ids: list[int], salt: str, priority: int = 0) -> int:
        request = GenerateRequest(prompt_ids=prompt_ids, max_tokens=1, scope=salt, priority=priority)
        async with self.generate(client, request) as steps:
            return max([step.cached_tokens async for step in steps])

    @asynccontextmanager
    async def generate(self, client: ClientSession, request: GenerateRequest) -> AsyncIterator[Steps]:
        body = msgspec.json.encode(self._body(request))
        async with self._post(client, self.generate_path, body, "application/json", _BUFFER_BYTES) as response:
            if not response.ok:
                message = f"HTTP {response.status}"
                with suppress(msgspec.DecodeError):
                    message = msgspec.json.decode(await response.read(), type=_Refusal).error.message
                raise self._failure(message, response.status)
            async with aclosing(self._steps(response)) as steps:
                # Pods send their headers before they look at a request, so only a first step shows that it was
                # admitted.
                yield _chained(await anext(steps), steps)

    async def _steps(self, response: ClientResponse) -> AsyncGenerator[Step, None]:
        try:
            async for step in self._translate(_events(response)):
                yield step
        except (ClientError, HttpProcessingError):
            raise BackendLostError(self) from None
        except msgspec.DecodeError as error:
            raise DraftmeshError(f"The {self.noun} sent an event of an unknown form: {error}.", status=500) from None

    def _failure(self, message: str, code: int | str | None) -> DraftmeshError:
        """Turns the pod's error into ours.

        A status such as 401 or 404 is not passed on, since it is not about our client's request.
        """
        status = code if isinstance(code, int) and code in (400, 429, 503) else 500
        return DraftmeshError(f"The {self.noun} gave no answer: {message.rstrip('.')}.", status=status)


async def _events(response: ClientResponse) -> AsyncIterator[bytes]:
    async for line in response.content:
        if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
            yield data


async def _chained(first: Step, rest: Steps) -> Steps:
    yield first
    async for step in rest:
        yield step

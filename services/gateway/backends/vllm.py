"""A vLLM pod, through its `/v1/completions` with `return_token_ids`."""

import secrets
from collections.abc import AsyncGenerator, AsyncIterator

import msgspec
from aiohttp import ClientSession

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.backends.base import BackendLostError
from draftmesh.services.gateway.backends.external import (
    ExternalBackend,
    ExternalError,
    common_fields,
    is_random,
    plain_step,
    pod_priority,
)
from draftmesh.shared.wire import GenerateRequest, Step


class _Choice(msgspec.Struct, frozen=True):
    token_ids: list[int]
    finish_reason: str | None = None


class _Details(msgspec.Struct, frozen=True):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct, frozen=True):
    prompt_tokens_details: _Details | None = None


class _Event(msgspec.Struct, frozen=True):
    choices: list[_Choice] = []
    usage: _Usage | None = None
    error: ExternalError | None = None


_DECODER = msgspec.json.Decoder(_Event)
# Past these limits vLLM's sampler raises inside its main process, which ends the pod.
_MAX_BIASES, _MAX_MASKED_STOPS = 1024, 128


class Vllm(ExternalBackend):
    noun = "vLLM pod"
    generate_path = "/v1/completions"
    flush_path = "/reset_prefix_cache"
    _takes_priority = False

    async def _learn_priorities(self, client: ClientSession) -> None:
        """Without `--scheduling-policy priority`, some releases refuse any priority but 0, and others ignore it."""
        self._takes_priority = True
        try:
            await self._cached_tokens(client, self._vocabulary.sample_ids[:2], f"probe-{secrets.token_hex(16)}", 1)
        except DraftmeshError:
            self._takes_priority = False

    def _unsupported_fields(self, request: GenerateRequest) -> dict[str, bool]:
        sampling = request.sampling
        stops = self._vocabulary.end_token_ids.union(request.stop_token_ids)
        return {
            # vLLM applies min_p before top_p, and we apply it after.
            "min_p": is_random(sampling) and sampling.min_p > 0 and sampling.top_p < 1,
            "logit_bias": len(sampling.logit_bias) > _MAX_BIASES,
            "min_tokens": request.min_tokens > 0 and len(stops) > _MAX_MASKED_STOPS,
        }

    def _body(self, request: GenerateRequest) -> dict[str, object]:
        priority = {"priority": pod_priority(request)} if self._takes_priority and request.priority else {}
        return common_fields(request) | {
            **priority,
            "model": self._model_name,
            "prompt": request.prompt_ids,
            "max_tokens": request.max_tokens,
            "min_tokens": request.min_tokens,
            "cache_salt": request.scope or None,
            "return_token_ids": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }

    async def _translate(self, events: AsyncIterator[bytes]) -> AsyncGenerator[Step, None]:
        # The last step is held back until the usage event that follows it, since only that has the cached tokens.
        last = None
        async for data in events:
            event = _DECODER.decode(data)
            if event.error:
                raise self._failure(event.error.message, event.error.code)
            for choice in event.choices:
                match choice.finish_reason:
                    case None:
                        yield plain_step(choice.token_ids, None)
                    case "stop" | "length" as reason:
                        last = plain_step(choice.token_ids, reason)
                    case other:
                        raise self._failure(f"it ended the request with {other!r}", None)
            if last and event.usage and (details := event.usage.prompt_tokens_details):
                last.cached_tokens = details.cached_tokens or 0
        if not last:
            raise BackendLostError(self)
        yield last

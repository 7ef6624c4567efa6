"""An SGLang pod, through its `/generate` with `input_ids`."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import suppress
from typing import Literal

import msgspec
from aiohttp import ClientSession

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


class _Finish(msgspec.Struct, frozen=True):
    type: Literal["stop", "length", "abort"]
    message: str = ""
    status_code: int | None = None


class _Meta(msgspec.Struct, frozen=True):
    completion_tokens: int = 0
    cached_tokens: int = 0
    finish_reason: _Finish | None = None


class _Event(msgspec.Struct, frozen=True):
    output_ids: list[int] = []
    meta_info: _Meta = _Meta()
    error: ExternalError | None = None


class _ServerInfo(msgspec.Struct, frozen=True):
    enable_priority_scheduling: bool = False
    schedule_low_priority_values_first: bool = False


_DECODER = msgspec.json.Decoder(_Event)


class Sglang(ExternalBackend):
    noun = "SGLang pod"
    generate_path = "/generate"
    _info = _ServerInfo()

    async def _learn_priorities(self, client: ClientSession) -> None:
        self._info = _ServerInfo()
        for path in "/server_info", "/get_server_info":  # Older releases have only the second.
            async with client.get(self.url + path) as response:
                if response.ok:
                    with suppress(msgspec.DecodeError):
                        self._info = msgspec.json.decode(await response.read(), type=_ServerInfo)
                    return

    def _unsupported_fields(self, request: GenerateRequest) -> dict[str, bool]:
        sampling, random = request.sampling, is_random(request.sampling)
        return {
            # SGLang's repetition penalty leaves the prompt out.
            "repetition_penalty": sampling.repetition_penalty != 1,
            # While SGLang speculates, it holds penalties fixed across a draft and may skip min_p.
            "frequency_penalty": sampling.frequency_penalty != 0,
            "presence_penalty": sampling.presence_penalty != 0,
            "min_p": random and sampling.min_p > 0,
            # SGLang does not renormalise between top_k and top_p.
            "top_k": random and sampling.top_k > 0 and sampling.top_p < 1,
            # With ignore_eos, SGLang ignores stop_token_ids too.
            "stop_token_ids": bool(request.stop_token_ids) and request.ignore_eos,
        }

    def _body(self, request: GenerateRequest) -> dict[str, object]:
        # SGLang may keep the context's last few positions for itself, and refuses a limit that reaches into them.
        fills_context = len(request.prompt_ids) + request.max_tokens == self.max_model_len
        limits = {"max_new_tokens": None if fills_context else request.max_tokens, "min_new_tokens": request.min_tokens}
        # By default SGLang serves higher values first. It serves a request without one last, so 0 is sent too.
        sign = 1 if self._info.schedule_low_priority_values_first else -1
        priority = {"priority": sign * pod_priority(request)} if self._info.enable_priority_scheduling else {}
        return {
            **priority,
            "input_ids": request.prompt_ids,
            "sampling_params": common_fields(request) | limits,
            "cache_salt": request.scope or None,
            "stream": True,
        }

    async def _translate(self, events: AsyncIterator[bytes]) -> AsyncGenerator[Step, None]:
        seen = 0
        async for data in events:
            event = _DECODER.decode(data)
            meta, finish = event.meta_info, event.meta_info.finish_reason
            if event.error:
                raise self._failure(event.error.message, event.error.code)
            reason = None
            if finish:
                if finish.type == "abort":
                    raise self._failure(finish.message, finish.status_code)
                reason = finish.type
            # An event has all ids so far or, with --incremental-streaming-output, the new ones. The list of all is
            # shared between queued events, so it can be ahead of their count.
            ids = event.output_ids
            fresh = ids[seen : meta.completion_tokens] if len(ids) >= meta.completion_tokens else ids
            if seen + len(fresh) != meta.completion_tokens:
                raise self._failure("its token ids do not add up to its count of them", None)
            if fresh or reason:
                yield plain_step(fresh, reason, 0 if seen else meta.cached_tokens)
            if reason:
                return
            seen += len(fresh)
        raise BackendLostError(self)

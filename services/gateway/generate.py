"""Running a `Generation`: encode its prompts, send each choice to a backend, and decode the steps."""

import asyncio
import time
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, closing
from dataclasses import dataclass, field

import msgspec
from aiohttp import ClientSession

from draftmesh.errors import context_overflow
from draftmesh.services.gateway.backends.failover import Failover, RetryBudget
from draftmesh.services.gateway.backends.pool import Placement, Pool
from draftmesh.services.gateway.formats.parser import AnswerParser
from draftmesh.services.gateway.formats.tools import plan_tool_use
from draftmesh.services.gateway.generation.events import Admitted, Event, Output, ScoredToken, Text
from draftmesh.services.gateway.generation.request import Chat, Generation, Infill, RawPrompts
from draftmesh.services.gateway.generation.scopes import Scopes
from draftmesh.services.gateway.learning import Learner
from draftmesh.services.gateway.metrics import ChoiceMeter, Metrics
from draftmesh.services.gateway.output.choice import Choice
from draftmesh.services.gateway.output.detokenizer import Detokenizer
from draftmesh.services.gateway.output.token_bytes import TokenBytes
from draftmesh.services.gateway.prompt.encoder import PromptEncoder
from draftmesh.services.gateway.prompt.worker_requests import Limits, Prompt, require_in_vocabulary, worker_requests
from draftmesh.services.gateway.request_log import Decoding, RequestLog
from draftmesh.services.gateway.stats import TenantStats
from draftmesh.shared.tally import Tally
from draftmesh.shared.tasks import merged
from draftmesh.shared.wire import GenerateRequest, Step

MAX_CHAT_CHARS = 4 << 20
"""Files and remembered responses can make a chat far longer than its request, and tokenizing takes much memory."""


@dataclass(frozen=True)
class Result:
    """A generation that has passed its checks. Reading `events` runs it, and closing them ends the work."""

    events: AsyncGenerator[Event, None]
    choices: list[Choice]
    """The choices in their current state, from which usage and statistics are read."""
    tally: Tally
    """The request's counts. Those of the output are filled in when `events` ends."""
    truncated: bool
    """Whether text was left out of a prompt to make it fit."""
    prompt_ids: list[list[int]]
    """The tokens of each prompt."""

    @property
    def prompt_tokens(self) -> int:
        return self.tally.prompt_tokens


@dataclass
class _PromptGroup:
    """The choices of one prompt. The first is admitted first, so that the others share its KV and prompt logprobs."""

    prompt: Prompt
    request: GenerateRequest
    placement: Placement
    admitted: asyncio.Event = field(default_factory=asyncio.Event)
    prefilled: asyncio.Event = field(default_factory=asyncio.Event)
    prompt_scored: list[ScoredToken] = field(default_factory=list)


@dataclass(frozen=True)
class _Run:
    group: _PromptGroup
    sample_index: int
    choice: Choice
    meter: ChoiceMeter


@dataclass(frozen=True, kw_only=True)
class Generator:
    model_name: str
    encoder: PromptEncoder
    token_bytes: TokenBytes
    sampling_defaults: Mapping[str, float]
    scopes: Scopes
    pool: Pool
    retries: RetryBudget
    metrics: Metrics
    learner: Learner
    stats: TenantStats
    request_log: RequestLog

    async def generate(self, generation: Generation, client: ClientSession, arrived_s: float) -> Result:
        generation = self.encoder.with_preset(generation)
        prompts = await self._encode(generation)
        limits = Limits(self._max_model_len(generation), self.pool.vocab_size(), self.pool.max_choices())
        scope = self.scopes.of(generation.tenant, generation.cache_salt)
        requests = await worker_requests(generation, prompts, self.encoder, self.sampling_defaults, limits, scope)
        defaulted = self.sampling_defaults.keys() - generation.sampling.keys()
        if generation.seed is None:
            defaulted.add("seed")
        runs: list[_Run] = []
        for prompt, request in zip(prompts, requests, strict=True):
            group = _PromptGroup(prompt, request, Placement(frozenset(defaulted)))
            for sample_index in range(generation.n):
                choice = self._new_choice(len(runs), generation, prompt)
                meter = ChoiceMeter(self.metrics, choice, len(prompt.ids), arrived_s, first_sample=not sample_index)
                runs.append(_Run(group, sample_index, choice, meter))
        tally = Tally(requests=1, prompt_tokens=sum(len(prompt.ids) for prompt in prompts))
        events = self._events(generation, runs, Failover(self.pool, client, self.retries), tally, arrived_s)
        truncated = any(prompt.truncated for prompt in prompts)
        return Result(events, [run.choice for run in runs], tally, truncated, [prompt.ids for prompt in prompts])

    def _max_model_len(self, generation: Generation) -> int:
        limit = self.pool.max_model_len()
        return min(limit, generation.max_model_len or limit)

    async def _encode(self, generation: Generation) -> list[Prompt]:
        if isinstance(source := generation.input, Chat):
            return [await self.encode_chat(source, generation.speculation)]
        if isinstance(source, Infill):
            ids, truncated = await self.encoder.gap(source, self._max_model_len(generation))
            stop_ids = self.encoder.infill.stop_ids
            return [Prompt(ids, source.param, continued=ids, stop_token_ids=stop_ids, truncated=truncated)]
        return [await self._encode_raw(given, source, generation.logprobs is not None) for given in source.prompts]

    async def encode_chat(self, chat: Chat, speculation: bool) -> Prompt:
        encoder = self.encoder
        if (chars := sum(message.chars for message in chat.messages)) > MAX_CHAT_CHARS:
            raise context_overflow(self.pool.max_model_len(), f"the messages have {chars} characters", "messages")
        use = plan_tool_use(chat.tools, chat.tool_choice, chat.parallel_tool_calls)
        ids = await encoder.chat(chat.messages, self.pool.max_model_len(), use.in_prompt if use else (), chat.options)
        if chat.earlier_ids:
            require_in_vocabulary(earlier_ids := list(chat.earlier_ids), self.pool.vocab_size(), "context")
            repeats_start = ids[:1] == encoder.tokenizer.encode("").ids[:1]
            ids = earlier_ids + ids[repeats_start:]
        continued = chat.messages[-1].text if chat.options.continue_final_message else ""
        return Prompt(
            ids,
            "messages",
            continued=ids if continued else (),
            tools=use,
            reasoning=encoder.reasoning_after(ids, continued),
            quoted_ids=await encoder.quotes(chat.messages) if use and speculation else (),
        )

    async def _encode_raw(self, given: str | list[int], source: RawPrompts, with_logprobs: bool) -> Prompt:
        max_model_len = self.pool.max_model_len()
        ids = await self.encoder.text(given, max_model_len) if isinstance(given, str) else given
        require_in_vocabulary(ids, self.pool.vocab_size(), "prompt")
        if not source.echo or len(ids) > max_model_len:  # A prompt that is too long is about to be refused.
            return Prompt(ids, "prompt", continued=ids)
        text, offsets = await asyncio.to_thread(self.token_bytes.echo, given)
        return Prompt(ids, "prompt", continued=ids, echo=text, echo_offsets=offsets if with_logprobs else ())

    def _new_choice(self, index: int, generation: Generation, prompt: Prompt) -> Choice:
        encoder, parser, shown = self.encoder, None, frozenset[int]()
        if isinstance(generation.input, Chat) and (prompt.tools or encoder.format.reasoning):
            parser = AnswerParser(encoder.format, prompt.tools, in_reasoning=prompt.reasoning == "open")
            shown = encoder.text_tags | encoder.call_tags if prompt.tools else encoder.text_tags
        return Choice(
            index,
            Detokenizer(self.token_bytes, prompt.continued, shown),
            generation.stops,
            min_tokens=generation.min_tokens,
            offset=len(prompt.echo),
            parser=parser,
            may_reason=bool(parser and encoder.format.reasoning),
            with_sources=generation.with_sources,
        )

    async def _events(
        self, generation: Generation, runs: list[_Run], failover: Failover, tally: Tally, arrived_s: float
    ) -> AsyncGenerator[Event, None]:
        unadmitted = len(runs)
        try:
            with self.stats.generating(generation.tenant, self.model_name):
                async with aclosing(merged([_dispatch(run, failover) for run in runs])) as steps:
                    async for run, step in steps:
                        if step is not None:
                            output = _decode(run, step)
                            if run.choice.finish_reason:
                                self._record(generation, run)
                            yield output
                        elif not (unadmitted := unadmitted - 1):
                            yield Admitted()
        finally:
            if started := [run for run in runs if run.choice.steps]:
                for run in started:
                    tally.add(run.meter.tally())
                tally.request_seconds = time.monotonic() - arrived_s
                self.stats.add(generation.tenant, self.model_name, tally)

    def _record(self, generation: Generation, run: _Run) -> None:
        salted = not run.group.request.may_learn
        backend = run.group.placement.backend
        decoding = Decoding(run.meter.decode_s, run.choice.steps, backend.pod if backend else "")
        self.request_log.add(generation.tenant, run.group.prompt.ids, run.choice.output_ids, decoding, salted=salted)
        if not salted:
            self.learner.add(generation.tenant, run.choice.output_ids)


async def _dispatch(run: _Run, failover: Failover) -> AsyncGenerator[tuple[_Run, Step | None], None]:
    """Yields None once a backend has admitted the choice, and then the choice's steps until `_decode` finds its end."""
    group, request = run.group, run.group.request
    if run.sample_index:
        await group.admitted.wait()
        request = msgspec.structs.replace(request, sample_index=run.sample_index, prompt_logprobs=False)
    async with aclosing(failover.steps(request, group.placement)) as steps:
        await anext(steps)
        run.meter.predicted_tokens = group.placement.predicted_tokens
        with closing(run.meter):
            group.admitted.set()
            yield run, None
            if run.sample_index and group.request.prompt_logprobs:
                await group.prefilled.wait()
            async for step in steps:
                yield run, step
                if run.choice.finish_reason:
                    return


def _decode(run: _Run, step: Step) -> Output:
    group, prompt = run.group, run.group.prompt
    output = run.choice.advance(step)
    run.meter.step()
    if output.is_first:
        if group.request.prompt_logprobs and not run.sample_index:
            entries = zip(prompt.ids, prompt.echo_offsets, [None, *step.prompt_logprobs], strict=True)
            group.prompt_scored = list(map(ScoredToken._make, entries))
            group.prefilled.set()
        output.parts[:0] = [Text(prompt.echo)] if prompt.echo else []
        output.scored[:0] = group.prompt_scored
    return output

"""The samples of one prompt, each of them a request to a back end."""

import asyncio
from collections.abc import Coroutine
from contextlib import AsyncExitStack, aclosing

from aiohttp import web
from msgspec.structs import replace

from draftmesh.services.gateway.answering.choice import Choice
from draftmesh.services.gateway.answering.delivery import Delivery
from draftmesh.services.gateway.answering.logprobs import Scored
from draftmesh.services.gateway.answering.text import Detokenizer
from draftmesh.services.gateway.asking.jobs import Prompt
from draftmesh.services.gateway.asking.schema import BaseRequest
from draftmesh.services.gateway.backends.failover import Failover
from draftmesh.services.gateway.backends.pool import Placement
from draftmesh.services.gateway.metrics import AnswerMeter
from draftmesh.services.gateway.state import ENCODER, LEARNER, METRICS, SAMPLING_DEFAULTS
from draftmesh.shared.wire import GenerateRequest, Step


class Samples:
    """The first sample is admitted first: it computes the prompt's KV and logprobs, and the others share them."""

    def __init__(
        self, app: web.Application, body: BaseRequest, prompt_index: int, prompt: Prompt, job: GenerateRequest
    ) -> None:
        self.choices = [
            Choice(
                prompt_index * body.n + sample,
                Detokenizer(app[ENCODER].call_tokenizer if prompt.tools else app[ENCODER].tokenizer, prompt.continued),
                body.stops,
                min_tokens=body.min_tokens,
                offset=len(prompt.echo),
            )
            for sample in range(body.n)
        ]
        self._app = app
        self._prompt = prompt
        self._job = job
        self._may_learn = not body.cache_salt
        defaulted = [name for name in app[SAMPLING_DEFAULTS] if getattr(body, name) is None]
        self._placement = Placement(frozenset(defaulted if body.is_seeded else [*defaulted, "seed"]))
        self._admitted = asyncio.Event()
        self._prefilled = asyncio.Event()
        self._prompt_scored: list[Scored] = []

    def runs(self, failover: Failover, delivery: Delivery, arrived_s: float) -> list[Coroutine[None, None, None]]:
        """To be awaited side by side."""
        return [self._run(sample, failover, delivery, arrived_s) for sample in range(len(self.choices))]

    async def _run(self, sample: int, failover: Failover, delivery: Delivery, arrived_s: float) -> None:
        app, job, choice = self._app, self._job, self.choices[sample]
        if sample:
            await self._admitted.wait()
            job = replace(job, sample_index=sample, prompt_logprobs=False)
        meter = AnswerMeter(app[METRICS], choice, len(job.prompt_ids), arrived_s, first_sample=not sample)

        async def admitted() -> None:
            meter.predicted_tokens = self._placement.predicted_tokens
            stack.callback(meter.close)
            self._admitted.set()
            await delivery.admitted()
            if sample and self._job.prompt_logprobs:
                await self._prefilled.wait()

        async with AsyncExitStack() as stack, aclosing(failover.steps(job, self._placement, admitted)) as steps:
            async for step in steps:
                piece = choice.advance(step)
                meter.step()
                if choice.steps == 1:
                    if not sample:
                        self._note_prefill(step)
                    piece.text = self._prompt.echo + piece.text
                    piece.scored[:0] = self._prompt_scored
                await delivery.add(choice, piece)
                if choice.finish_reason:
                    break
        if self._may_learn and choice.output_ids:
            app[LEARNER].add(job.tenant, choice.output_ids)

    def _note_prefill(self, step: Step) -> None:
        if self._job.prompt_logprobs:
            entries = zip(self._prompt.ids, self._prompt.echo_offsets, [None, *step.prompt_logprobs], strict=True)
            self._prompt_scored = list(map(Scored._make, entries))
        self._prefilled.set()

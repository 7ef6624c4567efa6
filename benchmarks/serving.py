"""Speed through HTTP, speculation on against off and against other servers: python -m benchmarks.serving WORKLOADS

Servers take turns, in an order that reverses each time. Each of ours has a fresh scope in each comparison, so no
answer is drafted from an earlier run of itself.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import cyclopts
import msgspec

from benchmarks.comparison import Comparison, Transformers, decoding, joined, report, rounds
from benchmarks.mesh import SMOLLM, running_mesh
from benchmarks.workloads import rewrites, spec_bench
from draftmesh.client.heads import ServerHeads
from draftmesh.client.measure import Run, Target, connect, measure, speculation_variants
from draftmesh.shared.model_files import open_model
from draftmesh.simulator.request_log import read_prompts

Name = Literal["spec_bench", "plain", "sampled", "math", "prefill", "long_context", "many_clients", "load", "rewrite"]
Comparisons = AsyncIterator[tuple[str, Comparison]]

PREFILL_TOKENS, LONG_CONTEXT_TOKENS, CLIENTS = 1024, 4000, 8
SHORT_ANSWER = {"max_tokens": 48, "ignore_eos": True}


@cyclopts.Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Options:
    model: str = SMOLLM
    prompts: int = 24
    """How many prompts a decoding comparison has."""
    max_tokens: int = 128
    """The most tokens in one of their answers."""
    rounds: int = 3
    """How many turns the other comparisons have."""
    clients: Annotated[tuple[int, ...], cyclopts.Parameter(consume_multiple=True)] = (1, 2, 4, 16, 64)
    """The loads at which speculation is compared with none."""
    answers: Path | None = None
    """The model's answers to other math problems, from benchmarks.answer_corpus."""
    peer: dict[str, str] | None = None
    """Other servers, as --peer.NAME URL. The first one must not speculate."""
    batching_peer: str | None = None
    """The URL of a server with 8 slots."""
    draft_model: str | None = None
    """Also run a mesh with this --draft-model, and with the `head` if there is one."""
    head: Path | None = None
    """Also run a mesh with this trained head."""
    before: str | None = None
    """The URL of another version of draftmesh that serves the model, to compare with wherever speculation is on."""
    instruction_set: str | None = None
    categories: Annotated[tuple[str, ...], cyclopts.Parameter(consume_multiple=True)] = ()
    """Spec-Bench's categories, or no-NAME to leave one out; all by default."""
    transformers_tokens: int = 0
    """Also run transformers, for this many tokens of each Spec-Bench answer."""


class Suite:
    """Each public method runs the comparisons of one `Name`."""

    def __init__(
        self,
        workloads: Path,
        options: Options,
        ours: Target,
        others: dict[str, Target],
        peers: dict[str, Target],
        batching: dict[str, Target],
    ) -> None:
        self._options, self._ours, self._peers, self._batching = options, ours, peers, batching
        self._others = others
        """Further meshes, which always speculate."""
        self._plain_peer = dict(islice(peers.items(), 1))
        self._tokenizer = open_model(options.model).tokenizer(control_tokens=False)
        self._spec_bench = read_prompts(workloads / "spec-bench.jsonl")
        chosen = spec_bench(workloads, options.categories)
        self._spread_prompts = chosen[:: max(1, len(chosen) // options.prompts)]
        self._math = read_prompts(workloads / "math/requests.jsonl")
        self._unasked = reversed(read_prompts(workloads / "math/more-prompts.jsonl"))
        self._passages = (prompt for prompt in self._spec_bench if len(prompt) > 2000)

    async def spec_bench(self) -> Comparisons:
        targets: dict[str, Any] = self._on_and_off() | self._peers
        if self._options.transformers_tokens:
            targets["transformers"] = Transformers(self._options.model, self._options.transformers_tokens)
        yield "Spec-Bench", decoding(await measure(targets, self._spread_prompts), cut_short=["transformers"])

    async def plain(self) -> Comparisons:
        """Decodes without speculation or a chat template, so that it also suits a model of random weights."""
        targets = _raw({"off": self._on_and_off()["off"]} | self._plain_peer, ignore_eos=True)
        yield "Plain decoding", decoding(await measure(targets, self._math[: self._options.prompts]))

    async def sampled(self) -> Comparisons:
        """Sends every other prompt at temperature 1, with each server's own defaults for the other samplers."""
        targets = self._on_and_off(temperature=1)
        targets |= {name: peer.with_fields(temperature=1) for name, peer in self._plain_peer.items()}
        yield "Spec-Bench, temperature 1", decoding(await measure(targets, self._spread_prompts[::2]))

    async def math(self) -> Comparisons:
        for temperature, peers in (0, self._peers), (0.7, {}):
            targets = self._on_and_off(temperature=temperature) | peers
            if self._options.answers:
                targets["corpus"] = speculation_variants(self._ours.with_fields(temperature=temperature))["on"]
            runs = await measure(targets, self._math[: self._options.prompts])
            yield f"Math, temperature {temperature}", decoding(runs)

    async def prefill(self) -> Comparisons:
        targets = _raw({"off": self._on_and_off()["off"]} | self._plain_peer, max_tokens=1)
        turns = await _take_turns((targets, [self._text(PREFILL_TOKENS)]) for _ in range(self._options.rounds))
        yield "Prefill", rounds(turns, lambda run: PREFILL_TOKENS / run.samples[0].first_token_s)

    async def long_context(self) -> Comparisons:
        targets = _raw({"off": self._on_and_off()["off"]} | self._plain_peer, **SHORT_ANSWER)
        text = self._text(LONG_CONTEXT_TOKENS)  # Later turns find it cached, which does not change decode speed.
        runs = await measure(targets, [text] * self._options.rounds)
        yield f"Context of {LONG_CONTEXT_TOKENS}", decoding(runs)

    async def many_clients(self) -> Comparisons:
        batching = {name: peer.with_fields(ignore_eos=True) for name, peer in self._batching.items()}
        yield f"{CLIENTS} clients", await self._throughput(self._on_and_off(ignore_eos=True) | batching, CLIENTS)

    async def load(self) -> Comparisons:
        for temperature in 0, 1:
            for clients in self._options.clients:
                targets = self._on_and_off(temperature=temperature, **SHORT_ANSWER)
                yield f"{clients} at once, temperature {temperature}", await self._throughput(targets, clients)

    async def rewrite(self) -> Comparisons:
        turns, edited = [], []
        for code, prompt, wanted in islice(rewrites(), self._options.rounds):
            targets = self._on_and_off()
            targets["prediction"] = self._on_and_off(prediction={"type": "content", "content": code})["on"]
            turns.append((_raw(targets, max_tokens=512, stop="```"), [prompt]))
            edited.append(wanted)
        runs = joined(await _take_turns(turns))
        yield "Rewriting a file", decoding(runs)
        likeness = (
            SequenceMatcher(None, answer.text, wanted, autojunk=False).ratio()
            for answer, wanted in zip(runs["off"].samples, edited, strict=True)
        )
        print("\nLikeness of each answer to the edited file:", *(f"{ratio:.2f}" for ratio in likeness))

    def _on_and_off(self, **fields: object) -> dict[str, Target]:
        targets = speculation_variants(self._ours.with_fields(corpora=[], **fields))
        for name, other in self._others.items():
            targets[name] = speculation_variants(other.with_fields(**fields))["on"]
        return targets

    def _text(self, tokens: int) -> str:
        ids: list[int] = []
        while len(ids) < tokens:
            ids += self._tokenizer.encode(next(self._passages).partition(" ")[2]).ids
        return self._tokenizer.decode(ids[:tokens])

    async def _throughput(self, targets: Mapping[str, Target], clients: int) -> Comparison:
        turns = ((targets, list(islice(self._unasked, clients))) for _ in range(self._options.rounds))
        return rounds(await _take_turns(turns), lambda run: run.summary().total_tokens_per_s)


async def _take_turns(turns: Iterable[tuple[Mapping[str, Target], list[str]]]) -> list[Mapping[str, Run]]:
    """Runs each turn, which is a set of servers and the prompts that each of them gets at once."""
    results: list[Mapping[str, Run]] = []
    for number, (targets, batch) in enumerate(turns):
        ordered = dict(reversed(targets.items())) if number % 2 else targets
        results.append(await measure(ordered, batch, len(batch), fresh=not number))
    return results


def _raw(targets: Mapping[str, Target], **fields: object) -> dict[str, Target]:
    return {name: replace(target.with_fields(**fields), chat=False) for name, target in targets.items()}


async def compare(workloads: Path, names: tuple[Name, ...], options: Options) -> dict[str, Comparison]:
    comparisons = {}
    async with AsyncExitStack() as stack:

        async def target(url: str) -> Target:
            return await stack.enter_async_context(connect(url, max_tokens=options.max_tokens, temperature=0, seed=0))

        async def mesh(*flags: str, head: Path | None = None) -> Target:
            isa = ["--instruction-set", options.instruction_set] if options.instruction_set else []
            url = stack.enter_context(running_mesh(options.model, *isa, *flags)).url
            if head:
                await ServerHeads(url, None, "").publish(head, generation="", replaces=None)
            return await target(url)

        ours = await mesh(*(["--corpus", str(options.answers)] if options.answers else []))
        others = {"before": await target(options.before)} if options.before else {}
        if options.head:
            others["head"] = await mesh(head=options.head)
        if options.draft_model:
            others["draft model"] = await mesh("--draft-model", options.draft_model, head=options.head)
        peers = {f"peer:{name}": await target(url) for name, url in (options.peer or {}).items()}
        batching = {f"peer:{CLIENTS} slots": await target(options.batching_peer)} if options.batching_peer else {}
        suite = Suite(workloads, options, ours, others, peers, batching)
        for name in names:
            async for title, comparison in getattr(suite, name)():
                report(title, comparison)
                comparisons[title] = comparison
    return comparisons


def main(workloads: Path, *names: Name, options: Options = Options(), save: Path | None = None) -> None:
    """Parameters
    ----------
    names
        The comparisons to run; all by default.
    save
        A JSON file for the results, which benchmarks.plot draws.
    """
    comparisons = asyncio.run(compare(workloads, names or get_args(Name), options))
    if save:
        save.write_bytes(msgspec.json.encode(comparisons))


if __name__ == "__main__":
    cyclopts.run(main)

"""What each source of drafts adds, and where its steps spend their time: python -m benchmarks.speculation WORKLOADS

One engine runs in this process, and its speculators take turns on each prompt, in an order that reverses each time.
They share the prompt's KV cache and nothing else. Only steps without prefill are timed. benchmarks.serving measures the
same through HTTP.
"""

import copy
import statistics
import time
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

import cyclopts
import msgspec
import numpy as np

from benchmarks.mesh import SMOLLM
from benchmarks.workloads import rewrites, spec_bench
from draftmesh.cython_ext.draft.drafter import MAX_NODES, Drafter
from draftmesh.services.gateway.prompt.template import ChatTemplate
from draftmesh.services.worker.draft.expert_cost import ExpertCost
from draftmesh.services.worker.draft.proposers import Proposer
from draftmesh.services.worker.draft.speculator import Speculator
from draftmesh.services.worker.draft.trained_head import HeadProposer, TrainedHead
from draftmesh.services.worker.engine.engine import Engine, load_engine
from draftmesh.services.worker.heads import HeadSet
from draftmesh.services.worker.models.signature import model_signature
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.shared.drafting import new_drafter
from draftmesh.shared.head_file import read_head
from draftmesh.shared.model_files import open_model
from draftmesh.shared.wire import Frame, GenerateRequest, Sampling, Step

Variant = Literal["off", "text", "head", "draft", "both"]
Several = cyclopts.Parameter(consume_multiple=True)
DEFAULTS = EngineSettings()
PHASES = ("forward", "proposers", "draft", "verify", "commit", "schedule")


class Answer(msgspec.Struct):
    """A row of --history. With the likeliest tokens before each of `output_ids`, those are recycled too."""

    prompt_ids: list[int]
    output_ids: list[int]
    top_ids: list[list[int]] = []
    top_logprobs: list[list[float]] = []


@dataclass
class Tally:
    totals: Counter[str] = field(default_factory=Counter)
    speeds: list[float] = field(default_factory=list)
    outputs: list[list[int]] = field(default_factory=list)


def warm(drafter: Drafter, answers: list[Answer]) -> None:
    for answer in answers:
        session = drafter.open(array("i", answer.prompt_ids))
        for first in range(0, len(answer.output_ids), MAX_NODES):
            rows = slice(first, first + MAX_NODES)
            tokens = answer.output_ids[rows]
            if answer.top_ids:
                logits, ids = np.array(answer.top_logprobs[rows], np.float32), np.array(answer.top_ids[rows], np.int32)
                session.recycle(tokens[:-1], list(range(-1, len(tokens) - 2)), logits, ids)
            session.extend(array("i", tokens))
        session.close()


def readings(engine: Engine) -> Counter[str]:
    counts = engine.counts
    return Counter(
        counts.seconds,
        proposers=counts.proposer_s,
        passes=engine.speculator.model_budget.passes,
        steps=counts.steps,
        tokens=counts.output_tokens,
        requests=counts.rows["decode"],
        nodes=counts.rows["draft"],
        seconds=time.perf_counter(),
    )


def take_turn(engine: Engine, requests: list[GenerateRequest], tally: Tally) -> None:
    frames: list[list[Frame]] = [[] for _ in requests]
    for request, own in zip(requests, frames, strict=True):
        engine.add(engine.admit(request, own.append))
    while not all(frames):
        engine.step()
    before = readings(engine)
    while not engine.idle:
        engine.step()
    spent = readings(engine) - before
    spent["draft"] -= spent["proposers"]
    tally.totals.update(spent)
    tally.speeds.append(spent["tokens"] / spent["seconds"])
    tally.outputs += [[token for step in own if isinstance(step, Step) for token in step.tokens] for own in frames]


def report(title: str, tallies: dict[Variant, Tally]) -> None:
    first_name, first = next(iter(tallies.items()))
    columns = [title, "Tokens/s", f"Against {first_name}", "Median pair", "Tokens a step", "Nodes", "Passes"]
    columns += ["Step, ms", *PHASES, "Equal"]
    print("\n|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
    for name, tally in tallies.items():
        totals = tally.totals
        speed = totals["tokens"] / totals["seconds"]
        pairs = [own / other for own, other in zip(tally.speeds, first.speeds, strict=True) if other]
        values = [speed, speed * first.totals["seconds"] / first.totals["tokens"], statistics.median(pairs)]
        values += [totals[count] / totals["requests"] for count in ("tokens", "nodes")]
        values += [totals["passes"] / totals["steps"]]
        values += [1000 * totals[phase] / totals["steps"] for phase in ("seconds", *PHASES)]
        equal = sum(own == other for own, other in zip(tally.outputs, first.outputs, strict=True))
        cells = " | ".join(f"{value:.2f}" for value in values)
        print(f"| {name} | {cells} | {equal} of {len(first.outputs)} |", flush=True)


def main(
    workloads: Path,
    *,
    model: str = SMOLLM,
    variants: Annotated[tuple[Variant, ...], Several] = ("off", "text"),
    temperatures: Annotated[tuple[float, ...], Several] = (0,),
    categories: Annotated[tuple[str, ...], Several] = (),
    prompts: int = 12,
    skip: int = 0,
    clients: int = 1,
    samples: int = 1,
    max_tokens: int = 128,
    rewrite: bool = False,
    head: Path | None = None,
    history: Path | None = None,
    settings: Annotated[EngineSettings, cyclopts.Parameter(name="*")] = DEFAULTS,
) -> None:
    """Parameters
    ----------
    variants
        What drafts besides the text: a trained `head`, the --draft-model or MTP head (`draft`), or `both`.
    categories
        Spec-Bench's categories; all by default.
    prompts
        How many prompts are taken, evenly spread.
    skip
        How many prompts to leave out at the start, which gives another selection.
    clients
        How many prompts run at once.
    samples
        How many answers to each prompt run at once, as with `n`.
    rewrite
        Rename a function in a file, in place of Spec-Bench.
    head
        A trained head, from `draftmesh heads export`.
    history
        Earlier answers that every variant has seen, as JSON lines with `prompt_ids` and `output_ids`.
    """
    files = open_model(model, weights=True)
    engine, tokenizer = load_engine(files, settings), files.tokenizer(control_tokens=True)
    loaded, template = engine.speculator, ChatTemplate(files)
    if rewrite:
        texts = [each.prompt for each in rewrites()][:prompts]
    else:
        chosen = spec_bench(workloads, categories)[skip:]
        chats = ([{"role": "user", "content": prompt}] for prompt in chosen[:: max(1, len(chosen) // prompts)])
        texts = [template.render(chat, []) for chat in chats][:prompts]
    prompt_ids = [tokenizer.encode(text, add_special_tokens=False).ids for text in texts]
    trained = TrainedHead(read_head(head, model_signature(files)), settings) if head else None
    answers = msgspec.json.Decoder(Answer).decode_lines(history.read_bytes()) if history else []

    def speculator(variant: Variant) -> Speculator:
        drafter = new_drafter(settings)
        warm(drafter, [] if variant == "off" else answers)
        cost = copy.deepcopy(loaded.cost)
        expert_cost = ExpertCost(engine.runner, cost) if cost and loaded.expert_cost else None
        return Speculator(drafter, settings.draft_tokens, cost, proposers(variant), expert_cost)

    def proposers(variant: Variant) -> Iterator[Proposer]:
        if variant in ("draft", "both"):
            yield from (each for each in loaded.proposers if each is not loaded.head_proposer)
        if variant in ("head", "both"):
            if not trained:
                raise SystemExit(f"The variant {variant} needs --head.")
            yield HeadProposer(trained.hidden_layers, HeadSet(shared=trained))

    for temperature in temperatures:
        engine.flush()  # Making a speculator may overwrite cached pages.
        speculators = {variant: speculator(variant) for variant in variants}
        tallies = {variant: Tally() for variant in variants}
        for turn, first in enumerate(range(0, len(prompt_ids), clients)):
            for variant in reversed(variants) if turn % 2 else variants:
                requests = [
                    GenerateRequest(
                        prompt_ids=ids,
                        max_tokens=max_tokens,
                        sampling=Sampling(temperature=temperature),
                        seed=seed,
                        sample_index=sample,
                        speculation=variant != "off",
                    )
                    for seed, ids in enumerate(prompt_ids[first : first + clients], first)
                    for sample in range(samples)
                ]
                engine.speculator = speculators[variant]
                take_turn(engine, requests, tallies[variant])
        report(f"Temperature {temperature:g}", tallies)


if __name__ == "__main__":
    cyclopts.run(main)

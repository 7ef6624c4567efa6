"""What a corpus adds through HTTP when the history is cold: python -m benchmarks.corpus_gain WORKLOADS

Each request has a scope of its own, so it drafts from nothing but its prompt and the corpus.
"""

import json
import secrets
from collections.abc import Mapping
from pathlib import Path

import cyclopts

from benchmarks.comparison import decoding, joined, report
from benchmarks.mesh import SMOLLM, running_mesh
from draftmesh.client.measure import Run, Target, connect, measure
from draftmesh.shared.model_files import open_model
from draftmesh.simulator.request_log import read_prompts

WORKLOADS = ("sql", "code", "replies")


async def main(
    workloads: Path, *names: str, model: str = SMOLLM, prompts: int = 16, earlier: int = 60, max_tokens: int = 64
) -> None:
    """Parameters
    ----------
    earlier
        How many other prompts the model answers first. Those answers are the corpus "own".
    """
    tokenizer = open_model(model).tokenizer(control_tokens=False)
    with running_mesh(model) as mesh:
        async with connect(mesh.url, max_tokens=max_tokens, temperature=0) as server:
            for name in names or WORKLOADS:
                every = read_prompts(workloads / name / "requests.jsonl")
                asked = every[:: len(every) // prompts][:prompts]
                others = [prompt for prompt in every if prompt not in asked]
                spread = others[:: max(1, len(others) // earlier)][:earlier]
                [answers] = (await measure({"earlier": server.with_fields(corpora=[])}, spread, 16)).values()
                own = "\n".join(json.dumps(sample.text) for sample in answers.samples).encode()
                await _upload(server, "own", own)
                await _upload(server, "people", (workloads / name / "corpus.jsonl").read_bytes())
                report(name, decoding(joined([await _turn(server, *turn) for turn in enumerate(asked)])))
                # An answer's count includes its end token, unless it was cut.
                lengths = ((len(tokenizer.encode(each.text).ids), each.tokens) for each in answers.samples)
                same = sum(tokens - again in ((0, 1) if tokens == max_tokens else (1,)) for again, tokens in lengths)
                print(f"\nAnswers whose text has as many tokens as the model wrote: {same} of {len(spread)}")


async def _upload(server: Target, name: str, lines: bytes) -> None:
    headers = {"Content-Type": "application/x-ndjson"}
    async with server.client.put(f"{server.url}/v1/corpora/{name}", data=lines, headers=headers) as response:
        response.raise_for_status()


async def _turn(server: Target, number: int, prompt: str) -> Mapping[str, Run]:
    variants = {"off": {"speculation": False}, "on": {"corpora": []}}
    variants |= {f"{name} corpus": {"corpora": [name]} for name in ("people", "own")}
    targets = [(name, server.with_fields(cache_salt=secrets.token_hex(8), **own)) for name, own in variants.items()]
    return await measure(dict(reversed(targets) if number % 2 else targets), [prompt], fresh=False)


if __name__ == "__main__":
    cyclopts.run(main)

"""Prints a model's own answers as a corpus: python -m benchmarks.answer_corpus PROMPTS > corpus.jsonl"""

import json
import sys
from pathlib import Path

import cyclopts

from benchmarks.mesh import SMOLLM, running_mesh
from draftmesh.client.measure import connect, measure
from draftmesh.simulator.request_log import read_prompts


async def main(prompts: Path, *, model: str = SMOLLM, limit: int = 1000, max_tokens: int = 128) -> None:
    with running_mesh(model) as mesh:
        async with connect(mesh.url, max_tokens=max_tokens, temperature=0) as server:
            [run] = (await measure({"answers": server}, read_prompts(prompts)[:limit], 16)).values()
    for sample in run.samples:
        print(json.dumps({"text": sample.text}))
    print(f"{run.summary().output_tokens} tokens in {len(run.samples)} answers", file=sys.stderr)


if __name__ == "__main__":
    cyclopts.run(main)

"""Rewriting a file with small edits, the old file as `prediction`: python -m benchmarks.rewrite FILE...

Python files will do. The first lines of each are sent with an instruction to rename their most frequent long name.
"""

import re
from collections import Counter
from pathlib import Path

import cyclopts

from benchmarks.decode import report
from benchmarks.mesh import SMOLLM, running_mesh
from draftmesh.cli.measure import Run, connect, speculation_variants


def instruction(code: str) -> str:
    [(name, _)] = Counter(re.findall(r"\b[a-z_]{6,}\b(?=[.,)\[])", code)).most_common(1)
    return f"```python\n{code}```\n\nRepeat the code above in full, with `{name}` renamed to `{name}_2`."


async def main(*files: Path, model: str = SMOLLM, lines: int = 40, max_tokens: int = 256) -> None:
    runs = {name: Run() for name in ("off", "on", "prediction")}
    with running_mesh(model) as url:
        async with connect(url, max_tokens=max_tokens, temperature=0) as server:
            for path in files:
                code = "".join(path.read_text().splitlines(keepends=True)[:lines])
                targets = speculation_variants(server)
                prediction = {"type": "content", "content": code}
                targets["prediction"] = speculation_variants(server)["on"].with_fields(prediction=prediction)
                for name, target in targets.items():
                    sample = await target.sample(instruction(code))
                    runs[name].samples.append(sample)
                    runs[name].wall_s += sample.first_token_s + sample.decode_s
    report(runs)


if __name__ == "__main__":
    cyclopts.run(main)

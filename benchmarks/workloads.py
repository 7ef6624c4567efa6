"""The prompts that several benchmarks share."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec


class Rewrite(NamedTuple):
    code: str
    prompt: str
    """Raw text, because a small model that is asked in a chat does not give the file back."""
    edited: str
    """The right answer."""


def spec_bench(workloads: Path, categories: Collection[str] = ()) -> list[str]:
    """Returns the prompts of some categories, or of all. With "no-NAME", it leaves a category out."""
    rows = msgspec.json.Decoder().decode_lines((workloads / "spec-bench.jsonl").read_bytes())
    known = {row["category"] for row in rows}
    if unknown := set(categories) - known - {f"no-{name}" for name in known}:
        raise SystemExit(f"Spec-Bench has no category {min(unknown)}; it has {', '.join(sorted(known))}.")
    wanted = (known & set(categories) or known) - {name[3:] for name in categories if name.startswith("no-")}
    return [row["prompt"] for row in rows if row["category"] in wanted]


def rewrites() -> Iterator[Rewrite]:
    """A function is renamed in each module of rewrite_inputs.jsonl, which holds fixed copies of some of ours."""
    for row in msgspec.json.Decoder().decode_lines(Path(__file__).with_name("rewrite_inputs.jsonl").read_bytes()):
        code, name = row["code"], row["function"]
        first_line, _, rest = code.partition("\n")
        after = f"After renaming `{name}` to `{name}_v2`:\n\n```python\n{first_line}\n"
        yield Rewrite(code, f"Before:\n\n```python\n{code}```\n\n{after}", rest.replace(name, f"{name}_v2"))

"""The prompts that several benchmarks share.

WORKLOADS is a folder of public data. Rows of a requests.jsonl are {"prompt", "output"}, and rows of the corpus.jsonl
beside it {"text"}. No request's output is in its corpus.

spec-bench.jsonl, from hemingkx/Spec-Bench (Apache 2.0)
    240 first turns in 13 categories, without outputs.
chat/, from tatsu-lab/alpaca_eval (CC BY-NC 4.0)
    122 instructions with Llama-3.1-8B-Instruct's answers. The corpus has its answers to 593 others.
math/, from openai/grade-school-math (MIT)
    177 GSM8K test problems with their authors' solutions. The corpus has 7,473 training solutions, and
    more-prompts.jsonl 2,000 training problems.
code/, from zorazrw/odex (CC BY-SA 4.0)
    Every third English ODEX problem that uses a library, 77, as "Write one line of Python that uses LIBRARY: INTENT".
    The corpus has 153 solutions of the others.
replies/, from tuetschek/e2e-dataset (CC BY-SA 4.0)
    The 630 test records of E2E, after "Describe this restaurant to a customer in one or two sentences:". The corpus
    has the 4,672 texts of its development set.
sql/, from taoyds/spider (Yu et al. 2018, CC BY-SA 4.0)
    81 Spider questions with schema and query. The corpus has 408 other queries on those databases.
"""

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

"""Tokens per step on an agent's edit calls, with and without the prompt's quoted spellings: python -m benchmarks.edits

Each request has read a module of Python's standard library. Its answer is replayed, with no model: a call that quotes
twelve lines and changes one, a call that rewrites the file, or prose that quotes nothing.

Tokens per step at 16 nodes with SmolLM2's tokenizer, from the prompt alone and with its quoted spellings. Prose gains
nothing.

    Arguments  File as read       Changing a line  Rewriting
    JSON       with line numbers  6.3, 11.2        4.6, 15.8
    JSON       without            6.0, 11.4        4.4, 15.9
    Tags       with line numbers  6.4, 10.8        4.6, 15.4
    Tags       without            11.1, 11.1       15.6, 15.6
"""

import random
import sysconfig
from array import array
from pathlib import Path

import cyclopts

from benchmarks.mesh import SMOLLM
from draftmesh.cython_ext.draft.drafter import Drafter
from draftmesh.services.gateway.formats.built_in import BUILT_IN
from draftmesh.services.gateway.generation.messages import Message
from draftmesh.services.gateway.prompt.quotes import quoted_texts
from draftmesh.shared.model_files import open_model
from draftmesh.simulator.replay import Request, replay

QUOTED_LINES = 12


def main(*, model: str = SMOLLM, files: int = 40, nodes: int = 16) -> None:
    tokenizer, rng = open_model(model).tokenizer(control_tokens=False), random.Random(0)
    paths = sorted(
        path for path in Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py") if 4000 < path.stat().st_size < 24000
    )
    sources = [path.read_text(encoding="utf-8") for path in rng.sample(paths, files)]

    def ids(text: str) -> "array[int]":
        return array("i", tokenizer.encode(text, add_special_tokens=False).ids)

    def edit(source: str) -> dict[str, str]:
        lines = source.splitlines()
        old = lines[(start := rng.randrange(len(lines) - QUOTED_LINES)) : start + QUOTED_LINES]
        return {
            "path": "module.py",
            "old": "\n".join(old),
            "new": "\n".join([*old[:6], f"{old[6]}  # checked", *old[7:]]),
        }

    edits, prose = list(map(edit, sources)), Path(__file__).parents[1].joinpath("LICENSE").read_text()
    print("| Format | File as read | Answer | Prompt alone | With quotes | Ratio |\n" + "|---" * 6 + "|")
    for name in ("hermes", "qwen-xml"):
        calls = BUILT_IN[name].calls
        answers = {
            "edit": [calls.write([("edit", arguments)]) for arguments in edits],
            "rewrite": [
                calls.write([("write", {"path": "module.py", "content": source[:3000]})]) for source in sources
            ],
            "prose": [prose[250 * index :][:250] for index in range(files)],
        }
        for form in ("numbered", "plain"):
            reads = [
                "\n".join(f"{number:6}\t{line}" for number, line in enumerate(source.splitlines(), 1))
                if form == "numbered"
                else source
                for source in sources
            ]
            prompts = [ids(read) for read in reads]
            quoted = [
                ids(quoted_texts([Message("tool", read)], calls)) + own
                for read, own in zip(reads, prompts, strict=True)
            ]
            for kind, outputs in answers.items():
                before, after = (
                    replay(map(Request, each, map(ids, outputs)), Drafter(), nodes).tokens_per_step
                    for each in (prompts, quoted)
                )
                print(f"| {name} | {form} | {kind} | {before:.2f} | {after:.2f} | {after / before:.2f} |")


if __name__ == "__main__":
    cyclopts.run(main)

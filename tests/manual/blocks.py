"""The fenced blocks of the manual."""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "examples/README.md", *sorted(ROOT.glob("docs/**/*.md"))]
_FENCED = re.compile(r"^[ >]*(```+|~~~+)(.*?)\n(.*?)^[ >]*\1$", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Block:
    language: str
    text: str

    def commands(self):
        """A shell block's commands, each on one line and without its comment."""
        lines = (re.sub(r"(^|\s+)#\s.*", "", line) for line in self.text.replace("\\\n", "").splitlines())
        return [line for line in lines if line]


def blocks_of(page):
    return [Block(language, text) for _, language, text in _FENCED.findall(page.read_text(encoding="utf-8"))]

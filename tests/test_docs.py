"""The manual's links lead somewhere, and its flags exist, and its generated pages are current."""

import re
import runpy
from pathlib import Path

import pytest

from draftmesh.cli.main import app

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / "examples/README.md",
    ROOT / "fuzz/README.md",
    *sorted(ROOT.glob("docs/*/*.md")),
]
FENCED = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z0-9-]*[a-z0-9](?![\w-])")
# The flags that the text names for other programs.
FOREIGN = {
    "cuda.md": {"--rehearse", "--python-version"},  # benchmarks.card
    "deploying.md": {"--build"},  # Compose
    "routing.md": {"--enable-prompt-tokens-details"},  # vLLM
}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub derives them from the headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def flags_of(command):
    """Those of its subcommands too."""
    flags = {name for name in command if name.startswith("--")}
    if command.default_command:
        arguments = command.assemble_argument_collection(default_parameter=app.default_parameter)
        flags |= {name for argument in arguments for name in argument.names}
    return flags.union(*(flags_of(command[name]) for name in command if not name.startswith("-")))


@pytest.fixture(scope="module")
def flags():
    return {name: flags_of(app[name]) | {"--config"} for name in app if not name.startswith("-")}


def test_the_generated_pages_are_current():
    for path, text in runpy.run_path(ROOT / "docs/generate.py")["files"]().items():
        assert path.read_text(encoding="utf-8") == text, "run docs/generate.py"


@each_page
def test_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


@each_page
def test_commands_have_the_flags_that_they_are_shown_with(page, flags):
    text = page.read_text(encoding="utf-8").replace("\\\n", " ")
    for command, arguments in re.findall(r"(?:^|`|\| )draftmesh ([a-z-]+)( [^`|\n]*)", text, re.MULTILINE):
        if FLAG.search(arguments):
            assert set(FLAG.findall(arguments)) <= flags[command], command


# The benchmarks' page is about their flags and other servers'.
@pytest.mark.parametrize(
    "page", sorted({*ROOT.glob("docs/*/*.md")} - {ROOT / "docs/reference/benchmarks.md"}), ids=lambda p: p.name
)
def test_flags_in_the_text_exist(page, flags):
    named = set(FLAG.findall(" ".join(re.findall(r"`(--[^`]*)`", prose(page)))))
    assert named - set().union(*flags.values()) == FOREIGN.get(page.name, set())


def test_the_manual_stays_short():
    written = [page for page in ROOT.glob("docs/**/*.md") if page.name not in ("flags.md", "metrics.md")]
    assert sum(len(page.read_text(encoding="utf-8").split()) for page in written) < 20_000


def test_the_quick_start_fits_one_screen():
    assert len((ROOT / "docs/guide/quick-start.md").read_text(encoding="utf-8").splitlines()) <= 30


def test_one_page_says_that_no_gpu_has_been_tried():
    texts = [" ".join(page.read_text(encoding="utf-8").split()) for page in PAGES if page.name != "CHANGELOG.md"]
    assert sum(text.count("never run on a GPU") for text in texts) == 1

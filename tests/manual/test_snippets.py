"""Every fenced block of the manual is run, page by page and in order, as a reader would.

A shell, console or Python block needs no entry here. Any other needs one in READERS, or its page's test fails.
"""

import io
import json
import re
import shutil
import tomllib
from contextlib import chdir, redirect_stdout

import aiohttp
import pytest
import pytest_asyncio
import yaml
from cyclopts import CycloptsError
from tokenizers import Tokenizer

from benchmarks.tiny_model import write_tiny_model
from draftmesh.shared.model_files import open_model
from tests.deploy.files import compose_services, output_of
from tests.harness.engines import MockEngine
from tests.harness.kv_engine import KvEngine
from tests.harness.processes import Service, until, until_healthy
from tests.harness.scripted import MODEL as POD_MODEL
from tests.manual.blocks import PAGES, ROOT, Block, blocks_of
from tests.manual.terminal import GATEWAY_PORT, Terminal
from tests.manual.unrunnable import checked_in_place_of_running

REAL_MODEL = re.compile(r"(?:sentence-transformers|cross-encoder)/[\w.-]+")
SENTENCE = "Open the settings and choose a new password."
INPUTS = {
    "docs/passwords.md": SENTENCE,
    "answers.jsonl": json.dumps({"text": SENTENCE}),
    "log.jsonl": "\n".join(json.dumps({"prompt": f"Question {n}", "output": SENTENCE}) for n in range(3)),
    "tickets.csv": f"id,reply\n1,{SENTENCE}\n",
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It is greedy, because the manual's requests have no seed."""
    folder = write_tiny_model(tmp_path_factory.mktemp("model"))
    (folder / "generation_config.json").write_text('{"do_sample": false}')
    return folder


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def running_mesh(model, tmp_path_factory):
    """It serves the pages that take a running server for granted, and drafts however busy the machine is."""
    folder = tmp_path_factory.mktemp("mesh")
    with Service(folder, "up", model, "--fixed-draft", "--threads", 1, "--data-dir", folder / "data") as up:
        await until_healthy(up)
        yield up


@pytest.fixture
async def terminal(model, running_mesh, aiohttp_server, tmp_path):
    """Its folder has the input files that the manual names, and a mock stands in for the manual's SGLang pod."""
    (tmp_path / "docs").mkdir()
    for name, text in INPUTS.items():
        (tmp_path / name).write_text(text)
    for name in "examples", "deploy":
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("mine"))
    for name in "compose.yaml", "compose.gpu.yaml":
        shutil.copy(ROOT / name, tmp_path)
    pod = await aiohttp_server(MockEngine("sglang", [[2]], Tokenizer.from_file(str(model / "tokenizer.json"))).app)
    async with KvEngine() as events:
        ports = {GATEWAY_PORT: running_mesh.port, "30000": pod.port, "5557": events.port, "5558": events.replay_port}
        with Terminal(tmp_path, model, ports) as terminal:
            yield terminal


class Reader:
    """Follows one page. A `read_` method gives a block that is data to the program that the page says reads it."""

    def __init__(self, terminal, running_mesh):
        self.terminal, self.running_mesh = terminal, running_mesh
        self.last_script = self.last_output = None

    async def follow(self, blocks):
        # The tiny model cannot stand in for these, and the terminal is offline.
        for name in {name for block in blocks for name in REAL_MODEL.findall(block.text)}:
            open_model(name, weights=True)
        # A page may show a file after the command that reads it.
        for block in blocks:
            for start, name in FILES.items():
                if block.text.startswith(start):
                    (self.terminal.folder / name).parent.mkdir(exist_ok=True)
                    (self.terminal.folder / name).write_text(self.terminal.with_model(block.text))
        for block in blocks:
            if block.language in ("sh", "console", "python"):
                await getattr(self, f"run_{block.language}")(block)
            else:
                readers = [read for start, read in READERS.items() if block.text.startswith(start)]
                assert readers, f"Nothing reads this block. Add it to READERS:\n{block.text}"
                await readers[0](self, block.text)

    async def run_sh(self, block):
        for command in block.commands():
            if "--engine" in command:
                command += f" --served-model-name {POD_MODEL}"
            if not checked_in_place_of_running(command, self.terminal.folder):
                await self.terminal.run(command)

    async def run_console(self, block):
        _, *turns = re.split(r"^\$ ", block.text, flags=re.MULTILINE)
        assert turns
        for command, _, shown in (turn.partition("\n") for turn in turns):
            assert await self.terminal.run(command) == shown

    async def run_python(self, block):
        self.last_script = self.terminal.with_ports(self.terminal.with_model(block.text))
        # A script runs in this process, since a new one would take many seconds to import torch again.
        with chdir(self.terminal.folder), redirect_stdout(io.StringIO()) as output:
            exec(self.last_script, {"__name__": "__main__"})
        self.last_output = output.getvalue()

    async def complete(self, base_url=f"http://127.0.0.1:{GATEWAY_PORT}/v1", **fields):
        body = {"messages": [{"role": "user", "content": "ab" * 20}], "max_tokens": 40, **fields}
        async with aiohttp.request(
            "POST", self.terminal.with_ports(f"{base_url}/chat/completions"), json=body
        ) as reply:
            assert reply.status == 200, await reply.text()
            return (await reply.json())["choices"][0]["message"]["content"]

    async def read_output(self, text):
        assert self.last_output == text

    async def read_request_line(self, text):
        """The numbers and the sources differ from run to run."""

        def shape(line):
            return re.sub(r"[\d.,]*\d", "N", re.sub(r" \(\w+ \d+(, \w+ \d+)*\)", " (SOURCES)", line)).strip()

        async def printed():
            await self.complete()  # A repeated request is cached, and drafted from the history.
            return shape(text) in map(shape, self.running_mesh.log().splitlines())

        await until(printed, "a line like the manual's", timeout_s=20)

    async def read_codex_settings(self, text):
        """CI has no agents, so the test follows the settings to the server. `make agents` runs the real ones."""
        settings = tomllib.loads(text)
        assert settings["model_context_window"] > 0  # Below a table's header, the key would be that table's.
        await self.complete(settings["model_providers"][settings["model_provider"]]["base_url"])

    async def read_opencode_settings(self, text):
        settings = json.loads(text)
        provider, model = settings["model"].split("/")
        assert settings["provider"][provider]["models"][model]["limit"].keys() == {"context", "output"}
        await self.complete(settings["provider"][provider]["options"]["baseURL"])

    async def read_batch_input(self, text):
        for name in "out.jsonl", "served.jsonl":
            row = json.loads((self.terminal.folder / name).read_text())
            assert (row["custom_id"], row["response"]["status_code"]) == (json.loads(text)["custom_id"], 200)

    async def read_config(self, text):
        (self.terminal.folder / "config.toml").write_text(self.terminal.with_model(text))
        await self.terminal.run("draftmesh up --config config.toml")
        await self.complete(corpora=["manual"])

    async def read_model_tables(self, text):
        """The page's own command has started the server."""
        url = self.terminal.with_ports(f"http://127.0.0.1:{GATEWAY_PORT}/v1/models")
        async with aiohttp.request("GET", url) as reply:
            tasks = {card["id"]: card["task"] for card in (await reply.json())["data"]}
        assert tasks == {"chat": "generate", "embed": "embed"}
        await self.complete(model="chat", corpora=["manual"])

    async def read_entry_point(self, text):
        """Lays out the preceding script as pip would install it, and has a request use its processor."""
        [(group, entries)] = tomllib.loads(text)["project"]["entry-points"].items()
        [(name, target)] = entries.items()
        folder = self.terminal.folder / "installed"
        (folder / "mine-1.dist-info").mkdir(parents=True)
        (folder / "mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
        (folder / "mine-1.dist-info/entry_points.txt").write_text(f"[{group}]\n{name} = {target}\n")
        (folder / f"{target.partition(':')[0]}.py").write_text(self.last_script)
        await self.terminal.run("export PYTHONPATH=$PWD/installed:$PYTHONPATH")
        await self.terminal.run(f"draftmesh up MODEL --allow-processor {name}")
        assert await self.complete(logits_processors=[{"name": name, "args": {"bonus": 100}}]) != await self.complete()

    async def read_compose_override(self, text):
        gateway = compose_services(self.terminal.folder / "compose.override.yaml")["gateway"]
        assert yaml.safe_load(text)["services"]["gateway"]["environment"].items() <= gateway["environment"].items()

    async def read_kustomization(self, text):
        rendered = output_of("kubectl", "kustomize", self.terminal.folder / "deploy/mine")
        assert all(f"image: {image['newName']}" in rendered for image in yaml.safe_load(text)["images"])

    async def read_adapter_rule(self, text):
        """CI has no prometheus-adapter, so the rule only has to select the series that the autoscaler asks for."""
        [rule] = yaml.safe_load(text)
        objects = yaml.safe_load_all(output_of("kubectl", "kustomize", self.terminal.folder / "deploy/mine"))
        [metrics] = [each["spec"]["metrics"] for each in objects if each["kind"] == "HorizontalPodAutoscaler"]
        pattern = re.search(r'__name__=~"(.*?)"', rule["seriesQuery"])[1]
        assert metrics
        assert all(re.fullmatch(pattern, metric["pods"]["metric"]["name"]) for metric in metrics)

    async def read_illustration(self, text):
        """A formula or a diagram is for people, and no program reads it."""


# Both tables know a block by how it starts.
FILES = {
    '{"custom_id"': "in.jsonl",
    "[models.": "team.toml",
    "services:": "compose.override.yaml",
    "resources:": "deploy/mine/kustomization.yaml",
}
READERS = {
    "[3, 4, 5": Reader.read_output,
    "14:02:11 POST": Reader.read_request_line,
    'model = "local"': Reader.read_codex_settings,
    '{\n  "model": "draftmesh/': Reader.read_opencode_settings,
    '{"custom_id"': Reader.read_batch_input,
    'model = "HuggingFaceTB/': Reader.read_config,
    "[models.": Reader.read_model_tables,
    "[project.entry-points": Reader.read_entry_point,
    "services:": Reader.read_compose_override,
    "resources:": Reader.read_kustomization,
    "- seriesQuery:": Reader.read_adapter_rule,
    "cost = ": Reader.read_illustration,
    "w        = ": Reader.read_illustration,
    "flowchart": Reader.read_illustration,
}
BLOCKS = {str(page.relative_to(ROOT)): blocks for page in PAGES if (blocks := blocks_of(page))}
ALL_BLOCKS = [block for blocks in BLOCKS.values() for block in blocks]


@pytest.mark.parametrize("page", BLOCKS)
async def test_the_snippets_work(page, terminal, running_mesh):
    await Reader(terminal, running_mesh).follow(BLOCKS[page])


def test_no_fence_is_missed_and_no_reader_is_stale():
    fences = [line for page in PAGES for line in page.read_text().splitlines() if re.match(r"[ >]*(```|~~~)", line)]
    assert len(fences) == 2 * len(ALL_BLOCKS)
    assert [start for start in READERS if not any(block.text.startswith(start) for block in ALL_BLOCKS)] == []


@pytest.mark.parametrize(
    "block",
    [
        Block("sh", "draftmesh kv-decode --no-such-flag"),
        Block("sh", "curl http://127.0.0.1:8000/no-such-route"),
        Block("sh", "pip install '.[no-such-extra]'"),
        Block("sh", "docker compose up --no-such-flag"),
        Block("sh", "kubectl apply --no-such-flag"),
        Block("sh", "python -m benchmarks.serving WORKLOADS --no-such-flag"),
        Block("console", "$ echo one\ntwo\n"),
        Block("python", "Speculate()"),
        Block("toml", "nothing = 'reads this'"),
    ],
    ids=lambda block: block.language,
)
async def test_a_wrong_snippet_fails(block, terminal):
    with pytest.raises((AssertionError, CycloptsError, NameError)):
        await Reader(terminal, None).follow([block])

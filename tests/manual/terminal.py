"""A reader's terminal, in which a page's commands run on a tiny model and on ports that the test owns."""

import asyncio
import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from tests.harness.processes import LIFELINE, Service, environment, free_port, until_healthy

GATEWAY_PORT = "8000"
_MODEL = re.compile(r"(?<![\w$])MODEL(?![\w=.])|HuggingFaceTB/[\w.:-]+|[\w.-]+\.gguf")
_PORT = re.compile(r"(?:(?<=127\.0\.0\.1:)|(?<=localhost:)|(?<=--port ))\d+")
_SERVER = re.compile(r"draftmesh (up|serve|gateway|worker|ingest-server|kv-index)\b")


class _Server(Service):
    """A service that a shell starts, so that its command line may use the shell's quotes and variables."""

    def __init__(self, command, port, folder, variables):
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        self._command, self._folder, self._variables = command, folder, variables
        self._log_path = folder / f"server-{port}.log"

    def start(self):
        with self._log_path.open("a") as log:
            self.process = subprocess.Popen(
                ["bash", "-c", f"exec {self._command}"],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=self._folder,
                env=self._variables | {LIFELINE: "1"},
                process_group=0,
            )


class Terminal(ExitStack):
    """Variables and servers last from one command to the next. `ports` maps the manual's ports to the real ones."""

    def __init__(self, folder, model, ports):
        super().__init__()
        self.folder, self.model, self.ports = folder, model, ports
        (folder / ".curlrc").write_text("fail-with-body\nnoproxy = *\n")
        self.variables = environment(
            PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            DRAFTMESH_DATA_DIR=str(folder / "data"),
            CURL_HOME=str(folder),
            HF_HUB_OFFLINE="1",
            PYTHONDONTWRITEBYTECODE="",  # Dozens of processes would each compile the source again.
            OMP_NUM_THREADS="1",  # Idle threads spin, which slows the other tests.
            DRAFTMESH_THREADS="1",
        )

    def with_model(self, text):
        return _MODEL.sub(str(self.model), text)

    def with_ports(self, text):
        """A port that the test does not own raises a KeyError, so no snippet reaches a developer's own server."""
        return _PORT.sub(lambda port: str(self.ports[port[0]]), text)

    async def run(self, command):
        """Gives the output of a command that succeeds. A server runs until the terminal is closed."""
        if _SERVER.match(command):
            return await self._serve(command.removesuffix("&"))
        dump = self.folder / ".variables"
        script = f"set -aeo pipefail\n{self.with_ports(self.with_model(command))}\nenv -0 > {shlex.quote(str(dump))}"
        options = {"cwd": self.folder, "env": self.variables, "stdin": subprocess.DEVNULL, "timeout": 200}
        done = await asyncio.to_thread(
            subprocess.run, ["bash", "-c", script], capture_output=True, text=True, **options
        )
        assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
        self.variables = dict(entry.split("=", 1) for entry in dump.read_text().split("\0") if entry)
        return done.stdout

    async def _serve(self, command):
        if "--port" not in command:
            command += f" --port {GATEWAY_PORT}"
        shown = re.search(r"--port (\d+)", command)[1]
        self.ports[shown] = free_port()
        command = command.replace(" ~/", f" {self.folder}/")  # A server must not write into the developer's home.
        server = _Server(self.with_ports(self.with_model(command)), self.ports[shown], self.folder, self.variables)
        await until_healthy(self.enter_context(server))
        return ""

import socket
import sys

import pytest

from draftmesh.cli import health
from draftmesh.errors import DraftmeshError
from tests.deploy.files import output_of
from tests.harness.processes import Service, free_port, run_command, until, until_healthy


async def test_a_ready_service_passes_whatever_the_proxy(tmp_path):
    with Service(tmp_path, "kv-index", "--data-dir", tmp_path) as service:
        await until_healthy(service)
        proxy = f"http://127.0.0.1:{free_port()}"
        done = await run_command("health", "--url", f"{service.url}/", http_proxy=proxy, no_proxy="", NO_PROXY="")
    assert (done.returncode, done.stdout) == (0, "ok\n")


async def test_an_unready_service_gives_its_reason(tiny_chat_model, tmp_path):
    with Service(tmp_path, "gateway", "--model", tiny_chat_model, "--data-dir", tmp_path) as gateway:
        await until(lambda: "listening" in gateway.log(), "the gateway to listen")
        done = await run_command("health", "--url", gateway.url)
    assert done.returncode == 1
    assert done.stderr.startswith(f"Error: {gateway.url} is not ready: No worker is ready")


def test_a_port_that_is_closed_or_silent_fails(monkeypatch):
    monkeypatch.setattr(health, "_TIMEOUT_S", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(DraftmeshError, match="timed out"):
            health.health(url=url)
    with pytest.raises(DraftmeshError, match="refused"):
        health.health(url=url)


@pytest.mark.parametrize("url", ["127.0.0.1:1", "http://", "http://127.0.0.1:port", "http://[::1"])
def test_a_bad_url_is_one_sentence(url):
    with pytest.raises(DraftmeshError, match=r"--url|No answer"):
        health.health(url=url)


def test_it_imports_nothing_slow():
    code = "import sys, draftmesh.cli.main, draftmesh.cli.health; print({'aiohttp', 'numpy'} & set(sys.modules))"
    assert output_of(sys.executable, "-c", code) == "set()\n"

"""compose.yaml, checked by Compose and then run without containers."""

import asyncio
import os
import re
import shutil
import subprocess
from contextlib import ExitStack, suppress
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

import aiohttp
import pytest
import redis
import yaml

from draftmesh.shared.settings import ListenSettings
from tests.deploy.files import ROOT, Stage, compose_services, documented_yaml
from tests.harness.processes import free_port, metric_value, until

PASSWORD = "set-in-the-env-file"
SERVICES = ("gateway", "worker", "ingest", "kv-index")


class Container:
    """One replica of a service as a plain process, with the command, variables and health check that Compose gives it.

    Hosts become loopback, each port a free one, and each volume a folder.
    """

    def __init__(self, name, service, ports, folder, install):
        self.name, self.ports = name, ports
        self._service = service
        self._mounts = {
            volume["target"]: Path(volume["source"]) if volume["type"] == "bind" else folder / volume["source"]
            for volume in service["volumes"]
        }
        for path in self._mounts.values():
            path.mkdir(exist_ok=True)
        variables = {key: value for key, value in service["environment"].items() if value is not None}
        command, path = service["command"], os.environ["PATH"]
        if "build" in service:
            image = Stage.named(service["build"]["target"])
            command, path, variables = image.entrypoint + command, install(image.extra), image.environment | variables
        self._options = {
            "cwd": self._mounts["/data"],
            "env": {key: self._mapped(value) for key, value in variables.items()} | {"PATH": str(path)},
        }
        self.process = subprocess.Popen(list(map(self._mapped, command)), **self._options)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def _mapped(self, text):
        for target, source in self._mounts.items():
            if Path(text).is_relative_to(target):
                return str(source / Path(text).relative_to(target))
        text = re.sub(r"0\.0\.0\.0|(?<=[/@])(redis|ingest|kv-index)(?=:\d)", "127.0.0.1", text)
        return re.sub(r"(?:^|(?<=[:=]))\d{4}$", lambda port: str(self.ports[port[0]]), text)

    async def check(self, **variables):
        kind, *command = map(self._mapped, self._service["healthcheck"]["test"])
        assert kind == "CMD"
        options = self._options | {"env": self._options["env"] | variables}
        return await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True, **options)

    async def service_healthy(self):
        assert self.process.poll() is None, f"{self.name} exited"
        with suppress(
            aiohttp.ClientError
        ):  # Polling with the check itself would starve the services that are starting.
            if self.name != "redis":
                url = self._mapped(self._service["healthcheck"]["test"][-1]).removeprefix("--url=")
                async with aiohttp.request("GET", f"{url}/health", raise_for_status=True):
                    pass
            return (await self.check()).returncode == 0
        return False

    def service_completed_successfully(self):
        assert self.process.poll() in (None, 0), f"{self.name} failed"
        return self.process.poll() == 0


async def up(stack, services, scale, folder, install):
    """`docker compose up --wait gateway`: each service starts once the conditions of its `depends_on` hold."""
    ports = {port: free_port() for port in ("6379", "8000", "8002", "8003")}
    running = {}

    @cache
    def waiting(name, condition):
        return asyncio.gather(*(until(getattr(each, condition), f"{name}: {condition}", 120) for each in running[name]))

    needs = {name: services[name].get("depends_on", {}) for name in (*SERVICES, "corpus", "redis")}
    for name in TopologicalSorter(needs).static_order():
        for other, dependency in needs[name].items():
            await waiting(other, dependency["condition"])
        running[name] = [
            stack.enter_context(Container(name, services[name], ports | {"8001": free_port()}, folder, install))
            for _ in range(scale.get(name, 1))
        ]
    await waiting("gateway", "service_healthy")
    return running


async def metric(port, name):
    async with aiohttp.request("GET", f"http://127.0.0.1:{port}/metrics", raise_for_status=True) as response:
        return metric_value(await response.text(), name)


async def test_the_mesh_starts_from_its_own_commands_and_serves(install, tiny_chat_model, tmp_path):
    if not shutil.which("redis-server"):
        pytest.skip("redis-server is not installed")
    model = str(tiny_chat_model)
    services = compose_services(DRAFTMESH_MODEL=model, REDIS_PASSWORD=PASSWORD, DRAFTMESH_THREADS="1")
    with ExitStack() as stack:
        running = await up(stack, services, {"worker": 3}, tmp_path, install)
        [gateway], [store] = running["gateway"], running["redis"]
        ports = gateway.ports

        async def all_followed():
            return await metric(ports["8003"], "draftmesh_kv_sources") == 3

        await until(all_followed, "kv-index to follow three workers")
        async with aiohttp.ClientSession(f"http://127.0.0.1:{ports['8000']}", raise_for_status=True) as client:
            [corpus] = (await (await client.get("/v1/corpora")).json())["data"]
            assert corpus["documents"] == len((ROOT / "examples/corpus.jsonl").read_text().splitlines())
            messages = [{"role": "user", "content": "How do I reset my password?"}]
            request = {"model": model, "messages": messages, "max_tokens": 8, "ignore_eos": True}

            async def routed_by_the_index():
                answer = await (await client.post("/v1/chat/completions", json=request)).json()
                assert answer["usage"]["completion_tokens"] == 8
                return await metric(ports["8003"], "kvcache_index_lookup_requests_total")

            await until(routed_by_the_index, "the gateway to ask kv-index")
        for worker in running["worker"]:
            assert await metric(worker.ports["8001"], "draftmesh_worker_corpora") == 1

        # While a worker runs: it has the series that Kubernetes scales by.
        autoscaler = yaml.safe_load((ROOT / "deploy/kubernetes/base/autoscaler.yaml").read_text())
        for each in autoscaler["spec"]["metrics"]:
            assert await metric(worker.ports["8001"], each["pods"]["metric"]["name"]) in (0, 1)

        with redis.Redis("127.0.0.1", ports["6379"], password=PASSWORD) as client:
            settings = client.config_get("appendonly", "maxmemory-policy")
        assert settings == {"appendonly": "yes", "maxmemory-policy": "noeviction"}
        assert (await store.check(REDISCLI_AUTH="another")).returncode != 0

        for name in ("worker", "ingest", "kv-index", "gateway", "redis"):
            for container in running[name]:
                container.process.terminate()
            assert [await asyncio.to_thread(each.process.wait, 45) for each in running[name]] == [0] * len(
                running[name]
            )
            assert (await running[name][0].check()).returncode != 0


@pytest.fixture(scope="module")
def services():
    return compose_services()


def test_only_three_ports_are_published_and_on_loopback(services):
    published = {(name, port["host_ip"]) for name, service in services.items() for port in service.get("ports", ())}
    assert published == {(name, "127.0.0.1") for name in ("gateway", "prometheus", "grafana")}


@pytest.mark.parametrize("name", SERVICES)
def test_services_can_be_reached_and_have_time_to_drain(services, name):
    service = services[name]
    assert service["environment"]["DRAFTMESH_HOST"] == "0.0.0.0"
    assert service["environment"]["DRAFTMESH_ALLOW_UNAUTHENTICATED"] == "true"
    assert list(service["networks"]) == ["default"]
    assert "container_name" not in service
    assert int(service["stop_grace_period"].removesuffix("s")) >= ListenSettings().drain_s + 10
    assert service["build"]["target"] == ("worker" if name == "worker" else "service")


def test_mounted_files_exist(services):
    bound = [volume for service in services.values() for volume in service["volumes"] if volume["type"] == "bind"]
    assert len(bound) == 4
    assert all(Path(volume["source"]).exists() and volume["read_only"] for volume in bound)


def test_prometheus_scrapes_each_service_and_every_replica_of_the_worker(services):
    jobs = yaml.safe_load((ROOT / "dashboards/prometheus/prometheus.yml").read_text())["scrape_configs"]
    jobs = {job["job_name"]: job for job in jobs}
    [found] = jobs["worker"]["dns_sd_configs"]
    assert (found["names"], found["type"]) == (["worker"], "A")
    targets = [f"worker:{found['port']}"]
    targets += [target for job in jobs.values() for each in job.get("static_configs", ()) for target in each["targets"]]
    assert sorted(target.partition(":")[0] for target in targets) == sorted(SERVICES)
    for name, port in (target.split(":") for target in targets):
        assert f"--port={port}" in services[name]["command"]
    assert set(services["prometheus"]["networks"]) == {"default", *services["grafana"]["networks"]}


def test_the_gpu_file_changes_the_worker_and_lets_no_gateway_start_without_keys(services):
    with_gpu = compose_services("compose.gpu.yaml")
    assert [name for name in services if with_gpu[name] != services[name]] == ["gateway", "worker"]
    assert with_gpu["gateway"]["environment"]["DRAFTMESH_ALLOW_UNAUTHENTICATED"] == "false"
    worker = with_gpu["worker"]
    assert worker["environment"] == services["worker"]["environment"] | {"DRAFTMESH_DEVICE": "cuda"}
    assert worker["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert Stage.named(worker["build"]["target"]).extra == "worker"


def test_a_further_model_is_a_worker_that_prometheus_and_kv_index_find(services):
    with_models = compose_services(COMPOSE_PROFILES="rag", DRAFTMESH_MAX_MODEL_LEN="8192")
    assert with_models.keys() - services.keys() == {"embedder", "reranker"}
    worker = with_models["worker"]
    for service in with_models["embedder"], with_models["reranker"]:
        differences = {key for key, value in worker["environment"].items() if service["environment"].get(key) != value}
        assert differences == {"DRAFTMESH_MODEL", "DRAFTMESH_MAX_MODEL_LEN"}
        assert {key for key, value in service.items() if worker.get(key) != value} == {
            "environment",
            "networks",
            "profiles",
        }
        assert service["networks"] == {"default": {"aliases": ["worker"]}}
    assert "DRAFTMESH_MODEL" not in services["kv-index"]["environment"]


def test_the_documented_override_gives_the_gateway_its_keys(tmp_path):
    (tmp_path / "override.yaml").write_text(documented_yaml("services:"))
    gateway = compose_services(tmp_path / "override.yaml")["gateway"]
    targets = {volume["target"] for volume in gateway["volumes"]}
    keys_folder, _, _ = gateway["environment"]["DRAFTMESH_API_KEYS_FILE"].rpartition("/")
    assert targets == {"/models", "/data", keys_folder}
    assert gateway["environment"]["DRAFTMESH_ALLOW_UNAUTHENTICATED"] == "false"

"""compose.yaml in a fresh copy of the checkout, with only its images and download settings replaced."""

import asyncio
import json
import os
from base64 import b64encode
from contextlib import asynccontextmanager, suppress
from ipaddress import ip_address

import aiohttp
import redis.asyncio
import yaml

from tests.containers.engine import BUILD_ARGUMENTS, NAME, STAND_IN, docker, run
from tests.deploy.files import copy_checkout
from tests.harness.processes import free_port, metric_value, until

NETWORK = f"{NAME}_default"
_PORTS = {"gateway": 8000, "worker": 8001, "ingest": 8002, "kv-index": 8003}
_HUB_VARIABLES = ("HF_ENDPOINT", "HF_HUB_DISABLE_XET", "HF_HUB_DOWNLOAD_TIMEOUT", "HF_HUB_ETAG_TIMEOUT")
_DOWNLOADING = ("corpus", "ingest", "worker", "embedder", "reranker", "gateway")
_CLIENT_VARIABLES = ("PATH", "HOME", "DOCKER_CONFIG", "DOCKER_CONTEXT", "DOCKER_HOST")


class Endpoint:
    """A service's HTTP port, in the form that `tests.harness.calls` takes."""

    def __init__(self, url):
        self.url = url

    async def text(self, path, **options):
        timeout = aiohttp.ClientTimeout(total=20)
        async with aiohttp.request(
            "GET", self.url + path, timeout=timeout, raise_for_status=True, **options
        ) as response:
            return await response.text(errors="replace")

    async def answers(self, path="/health", **options):
        with suppress(aiohttp.ClientError, TimeoutError):
            await self.text(path, **options)
            return True
        return False

    async def metric(self, name, **labels):
        return metric_value(await self.text("/metrics"), name, **labels)


class Container:
    def __init__(self, identity, service):
        self.id, self.service = identity, service

    async def docker(self, *arguments):
        """Runs a command of Docker's that takes the container last, while the test's clients go on."""
        return await asyncio.to_thread(docker, *arguments, self.id)

    async def state(self):
        return json.loads(await self.docker("inspect"))[0]

    async def address(self):
        return ip_address((await self.state())["NetworkSettings"]["Networks"][NETWORK]["IPAddress"])

    async def endpoint(self):
        return Endpoint(f"http://{await self.address()}:{_PORTS[self.service]}")

    async def output_of(self, *command):
        return await asyncio.to_thread(docker, "exec", self.id, *command)

    async def cut_off(self):
        await self.docker("network", "disconnect", NETWORK)

    async def reconnect(self):
        await self.docker("network", "connect", f"--alias={self.service}", NETWORK)


class Project:
    """All projects have one name, and so share their images. Only one may exist at a time."""

    def __init__(self, folder, **variables):
        self.folder = copy_checkout(folder)
        ports = {name: free_port() for name in ("GATEWAY_PORT", "PROMETHEUS_PORT", "GRAFANA_PORT")}
        self.gateway, self.prometheus, self.grafana = (Endpoint(f"http://127.0.0.1:{each}") for each in ports.values())
        self.variables = ports | variables
        self.hub_settings = {name: os.environ[name] for name in _HUB_VARIABLES if name in os.environ}

    async def __aenter__(self):
        await self._remove()  # A run that was killed leaves its containers.
        return self

    async def __aexit__(self, *_):
        print((await self.compose("logs", "--no-color", "--tail=100")).stdout)  # pytest shows it if the test failed.
        await self._remove()

    async def compose(self, *arguments, check=True, released=False):
        services = {name: {"image": f"{STAND_IN}:{name}"} for name in ("redis", "prometheus", "grafana")}
        services |= {name: {"environment": dict(self.hub_settings)} for name in _DOWNLOADING}
        services["setup"] = {"build": {"args": BUILD_ARGUMENTS}}
        if released:  # An override may not name a service that the released file lacks.
            services = {name: each for name, each in services.items() if "image" in each}
        (self.folder / "stand-ins.yaml").write_text(yaml.safe_dump({"services": services}))
        names = "released.yaml" if released else "compose.yaml", "stand-ins.yaml", "compose.override.yaml"
        files = [f"--file={name}" for name in names if (self.folder / name).exists()]
        variables = {name: os.environ[name] for name in _CLIENT_VARIABLES if name in os.environ}
        variables |= {name: str(value) for name, value in self.variables.items()}
        command = "docker", "compose", f"--project-name={NAME}", *files, *arguments
        return await asyncio.to_thread(run, *command, cwd=self.folder, env=variables, check=check)

    async def up(self, *arguments):
        await self.compose("up", "--detach", *arguments)
        await until(self.gateway.answers, "the gateway to be ready", 300)

    async def containers(self, service):
        filters = [f"--filter=label=com.docker.compose.{each}" for each in (f"project={NAME}", f"service={service}")]
        return [Container(each, service) for each in (await asyncio.to_thread(docker, "ps", "-aq", *filters)).split()]

    async def container(self, service):
        [only] = await self.containers(service)
        return only

    async def password_of(self, service):
        return (await self.compose("exec", service, "cat", f"/{service}-password/password")).stdout.removesuffix("\n")

    async def redis_accepts(self, password):
        """Any user of the host can reach a container's address."""
        address = await (await self.container("redis")).address()
        with suppress(redis.AuthenticationError):
            async with redis.asyncio.Redis(host=str(address), password=password, retry=None) as client:
                return await client.config_get("appendonly") == {"appendonly": "yes"}
        return False

    async def grafana_accepts(self, password):
        await until(lambda: self.grafana.answers("/api/health"), "Grafana to start")
        credentials = b64encode(f"admin:{password}".encode()).decode()
        return await self.grafana.answers("/api/user", headers={"Authorization": f"Basic {credentials}"})

    @asynccontextmanager
    async def free_addresses_taken(self):
        """Fills the gaps among the network's addresses, since Docker gives a container the lowest free one."""
        [network] = json.loads(await asyncio.to_thread(docker, "network", "inspect", NETWORK))
        taken = [int(ip_address(each["IPv4Address"].partition("/")[0])) for each in network["Containers"].values()]
        gaps = max(taken) - int(ip_address(network["IPAM"]["Config"][0]["Gateway"])) - len(taken)
        sleep = "run", "--detach", "--rm", f"--network={NETWORK}", f"{STAND_IN}:debian", "sleep", "600"
        sleepers = []
        try:
            for _ in range(gaps):
                sleepers.append(await asyncio.to_thread(docker, *sleep))
            yield
        finally:
            if sleepers:
                await asyncio.to_thread(docker, "rm", "--force", *sleepers)

    async def _remove(self):
        await self.compose("--profile=*", "down", "--volumes", "--remove-orphans", "--timeout=0")

"""A real Prometheus scrapes a real mesh, which has served a load."""

import asyncio
import json
import math
import random
import re
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import aiohttp
import pytest
import pytest_asyncio
import yaml
from prometheus_client.parser import text_string_to_metric_families

from draftmesh.services.worker.models.signature import model_signature
from draftmesh.shared.model_files import open_model
from draftmesh.shared.settings import StoreSettings
from draftmesh.shared.store import open_store
from draftmesh.shared.store.heads import TenantHeads
from tests.harness.heads import head_path, publish_head
from tests.harness.processes import Service, free_port, run_command, until, until_healthy

ROOT = Path(__file__).parents[2]
CONFIG = ROOT / "dashboards/prometheus"
DASHBOARDS = sorted((ROOT / "dashboards/grafana/dashboards").iterdir())
REQUESTS, PROMPT_TOKENS, OUTPUT_TOKENS = 24, 100, 40
PRIVATE = "private-name"


@contextmanager
def prometheus(folder, jobs):
    """With the shipped config, but for its addresses and its interval."""
    config = yaml.safe_load((CONFIG / "prometheus.yml").read_text())
    config["global"]["scrape_interval"] = "1s"
    config["rule_files"] = [str(CONFIG / name) for name in config["rule_files"]]
    for job in config["scrape_configs"]:
        job.pop("dns_sd_configs", None)
        job["static_configs"] = [{"targets": [f"127.0.0.1:{service.port}" for service in jobs[job["job_name"]]]}]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=tsdb", f"--web.listen-address={address}"]
    with subprocess.Popen(["prometheus", *flags], cwd=folder) as process:
        try:
            yield f"http://{address}"
        finally:
            process.kill()


def for_tiny(query):
    """With one model chosen, a series that lacks the model's name would vanish from its panel."""
    return query.replace("$model", "tiny")


async def call(method, url, status=200, **options):
    async with aiohttp.request(method, url, **options) as response:
        assert response.status == status, await response.text()
        return await response.text()


async def values(url, query):
    """The numbers that a query gives now. A division of nothing by nothing is not one."""
    reply = json.loads(await call("POST", f"{url}/api/v1/query", data={"query": query}))
    return [value for series in reply["data"]["result"] if math.isfinite(value := float(series["value"][1]))]


async def until_scraped(url, targets):
    query = f"timestamp(up) > {time.time()} and up == 1"

    async def scraped():
        try:
            async with aiohttp.request("GET", f"{url}/-/ready", raise_for_status=True):
                return len(await values(url, query)) == targets
        except aiohttp.ClientError:
            return False

    await until(scraped, "a new scrape of every target")


async def serve_a_load(gateway, workers, common, folder, model):
    head = head_path(folder, model_signature(open_model(str(model))))
    async with open_store(StoreSettings(data_dir=str(folder / "data"))) as store:
        for tenant in PRIVATE, "":
            await publish_head(TenantHeads(store, "tiny", tenant), head)
    (folder / "text.txt").write_text("A tenant's own text.")
    ingested = await run_command("ingest", folder / "text.txt", "--name", PRIVATE, "--tenant", PRIVATE, *common)
    assert ingested.returncode == 0, ingested.stderr
    await call("PUT", f"{gateway.url}/v1/corpora/{PRIVATE}", json={"documents": ["The operator's text."]})

    async def described():
        texts = [await call("GET", f"{worker.url}/metrics") for worker in workers]
        wanted = 'corpus_tokens{kind="operator"', 'corpus_tokens{kind="tenant"', "head_hit_rate{"
        return all(series in text for series in wanted for text in texts)

    await until(described, "both workers to have the corpora and the head")
    rng = random.Random(0)
    prompts = [rng.choices(range(3, 259), k=PROMPT_TOKENS) for _ in range(4)]
    url, fields = f"{gateway.url}/v1/completions", {"max_tokens": OUTPUT_TOKENS, "temperature": 0, "ignore_eos": True}
    for _ in range(REQUESTS // len(prompts)):
        await asyncio.gather(*(call("POST", url, json={"prompt": prompt, **fields}) for prompt in prompts))
    await call("POST", url, 400, json={"prompt": "a", "temperature": -1})
    await call("GET", f"{gateway.url}/{PRIVATE}", 404)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def scraped(promtool, tiny_chat_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scrape")
    common = ["--model", tiny_chat_model, "--served-model-name", "tiny", "--data-dir", folder / "data"]
    with ExitStack() as stack:

        def start(command, *flags):
            return stack.enter_context(Service(folder, command, *common, *flags))

        workers = [start("worker", "--threads", 1, "--fixed-draft", "--draft-tokens", 7) for _ in range(2)]
        ingest, index = start("ingest-server"), start("kv-index")
        gateway = start("gateway", "--ingest-url", ingest.url, "--kv-index-url", index.url)
        services = [gateway, *workers, ingest, index]
        jobs = {"gateway": [gateway], "worker": workers, "ingest": [ingest], "kv-index": [index]}
        url = stack.enter_context(prometheus(folder, jobs))
        await until_healthy(*services)
        await until_scraped(url, len(services))
        await serve_a_load(gateway, workers, common, folder, tiny_chat_model)
        await until_scraped(url, len(services))
        texts = [await call("GET", f"{service.url}/metrics") for service in services]
        yield SimpleNamespace(url=url, gateway=gateway, workers=workers, texts=texts)


@pytest.mark.parametrize("path", DASHBOARDS, ids=lambda path: path.stem)
async def test_every_query_of_every_panel_returns_data(scraped, path):
    empty = [
        (panel["title"], target["expr"])
        for panel in json.loads(path.read_text())["panels"]
        for target in panel["targets"]
        if not await values(scraped.url, for_tiny(target["expr"]).replace("$__rate_interval", "10m"))
    ]
    assert not empty


async def test_choosing_another_model_hides_this_ones_series(scraped):
    panels = [panel for path in DASHBOARDS for panel in json.loads(path.read_text())["panels"]]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    shown = [
        query
        for query in queries
        if await values(scraped.url, query.replace("$model", "another").replace("$__rate_interval", "10m"))
    ]
    assert [query for query in shown if not re.search(r"kv_|kvcache_|http_requests_|process_|or vector", query)] == []


async def test_every_series_that_a_rule_or_a_panel_names_exists(scraped):
    """A rule on a series that is not there never fires, and `or vector(0)` hides one from a panel."""
    text = "".join(path.read_text() for path in [CONFIG / "alerts.yml", *DASHBOARDS]).replace('\\"', '"')
    selectors = set(re.findall(r"(?:draftmesh|kvcache)_\w+(?:\{.*?\})?", text))
    selectors = {selector.replace("!~", "=~") for selector in selectors}
    assert selectors
    assert [selector for selector in selectors if not await values(scraped.url, for_tiny(selector))] == []


def test_promtool_passes_every_service_and_no_name_shows(scraped, promtool):
    for text in scraped.texts:
        promtool("check", "metrics", stdin=text)
        assert PRIVATE not in text


def test_every_live_series_is_documented(scraped):
    documented = set(re.findall(r"`(\w+?)(?:_total)?`", (ROOT / "docs/reference/metrics.md").read_text()))
    names = {family.name for text in scraped.texts for family in text_string_to_metric_families(text)}
    assert {name for name in names if name.startswith(("draftmesh_", "kvcache_"))} - documented == set()


async def test_the_gateway_counts_responses_but_not_probes(scraped):
    responses = "draftmesh_http_responses_total"
    counts = [await scraped.gateway.metric(responses, status=status) for status in ("200", "400", "404", "503")]
    assert counts == [REQUESTS + 1, 1, 1, 0]


async def test_the_workers_counts_agree_with_the_gateways(scraped):
    async def workers(name, **labels):
        return sum([await worker.metric(f"draftmesh_worker_{name}", **labels) for worker in scraped.workers])

    async def gateway(name):
        return await scraped.gateway.metric(f"draftmesh_{name}_total")

    prefill, decode, draft = [await workers("rows_total", kind=kind) for kind in ("prefill", "decode", "draft")]
    assert await workers("output_tokens_total") == REQUESTS * OUTPUT_TOKENS
    assert decode + await gateway("spec_decode_num_accepted_tokens") == REQUESTS * OUTPUT_TOKENS
    assert draft == await gateway("spec_decode_num_draft_tokens") > 0
    assert prefill == REQUESTS * (PROMPT_TOKENS - 1) - await gateway("prefix_cache_hits")
    assert 0 < await workers("draft_budget_nodes_count") <= await workers("steps_total") <= decode
    for phase in ("schedule", "draft", "forward", "verify", "commit"):
        assert await workers("step_seconds_total", phase=phase) > 0

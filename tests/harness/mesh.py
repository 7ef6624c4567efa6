"""One mesh of real processes that serves the real model, shared by the whole run."""

from dataclasses import dataclass
from pathlib import Path

import openai
import pytest
import pytest_asyncio

from tests.harness.processes import Service, until_healthy

MODEL_NAME = "test/smollm"
MAX_MODEL_LEN = 2048


@dataclass
class SharedMesh:
    gateway: Service
    ingest: Service
    worker: Service
    data_dir: Path


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def mesh(smollm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mesh")
    common = ["--model", smollm, "--served-model-name", MODEL_NAME, "--data-dir", folder / "data"]
    # A draft of fixed size, so that what is accepted does not depend on how busy the machine is.
    limits = ["--max-model-len", MAX_MODEL_LEN, "--fixed-draft", "--draft-tokens", 7]
    with (
        Service(folder, "worker", *common, *limits) as worker,
        Service(folder, "ingest-server", *common) as ingest,
        Service(folder, "gateway", *common, "--ingest-url", ingest.url) as gateway,
    ):
        await until_healthy(worker, ingest, gateway)
        yield SharedMesh(gateway, ingest, worker, folder / "data")


@pytest.fixture
async def openai_client(mesh):
    async with openai.AsyncOpenAI(base_url=f"{mesh.gateway.url}/v1", api_key="none", max_retries=0) as client:
        yield client

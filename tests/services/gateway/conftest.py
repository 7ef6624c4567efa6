import pytest

from draftmesh.services.gateway import app as gateway_app
from draftmesh.services.gateway.api.state import MODELS
from draftmesh.services.gateway.backends.pool import Pool
from draftmesh.services.gateway.settings import GatewaySettings
from draftmesh.shared.model_files import open_model
from draftmesh.shared.secret import MeshSecret
from draftmesh.shared.store import open_store
from draftmesh.shared.wire import UNDRAFTED, Step, WorkerInfo
from tests.harness.processes import until
from tests.harness.scripted import CORPUS, MODEL, PROMPT, ScriptedWorker


@pytest.fixture(scope="module")
def tokenizer(smollm):
    return open_model(str(smollm)).tokenizer(control_tokens=True)


@pytest.fixture(scope="module")
def script(tokenizer):
    one, two, three, four, five = tokenizer.encode("one two three four five").ids
    return [
        Step(tokens=[one], sources=[UNDRAFTED], cached_tokens=1),
        Step(tokens=[two, three, four], sources=[CORPUS, PROMPT, UNDRAFTED], drafted=[CORPUS, PROMPT, CORPUS, CORPUS]),
        Step(tokens=[five], sources=[UNDRAFTED], drafted=[PROMPT], finish_reason="length"),
    ]


@pytest.fixture
def start(smollm, script, tmp_path, aiohttp_server, aiohttp_client, monkeypatch):
    """Starts a gateway and its workers, and returns once it has probed them all."""
    monkeypatch.setattr(Pool, "poll_interval_s", lambda self: 0.02)

    async def start(workers=1, fingerprint=None, model=smollm, max_model_len=64, max_requests_of_worker=None, **flags):
        settings = GatewaySettings(model=str(model), served_model_name=MODEL, data_dir=str(tmp_path), **flags)
        app = gateway_app.create_app(settings)
        tokenizer = app[MODELS].default.encoder.tokenizer
        workers = [ScriptedWorker(script) for _ in range(workers)]
        for worker in workers:
            (secret := MeshSecret(settings)).guard(worker.app, lambda worker=worker: worker.info.url)
            worker.server = await aiohttp_server(worker.app)
            worker.info = WorkerInfo(
                url=f"http://127.0.0.1:{worker.server.port}",
                model_name=MODEL,
                tokenizer_fingerprint=fingerprint or app[MODELS].default.files.tokenizer_fingerprint,
                fingerprint="scripted",
                max_model_len=max_model_len,
                max_requests=max_requests_of_worker,
                vocab_size=tokenizer.get_vocab_size(),
                page_size=16,
                total_pages=8,
                used_pages=2,
            )
            async with open_store(settings) as store:
                await secret.refresh(store)
                await store.heartbeat(worker.info)
        client = await aiohttp_client(await aiohttp_server(app, auto_decompress=False))
        if not fingerprint:
            await until(lambda: len(app[MODELS].default.pool.worker_infos()) == len(workers), "the workers to be found")
        return client, *workers

    return start

import asyncio

import pytest
from prometheus_client import CollectorRegistry
from tokenizers import Tokenizer, models

from draftmesh.cython_ext.draft.fingerprint import tokenizer_fingerprint
from draftmesh.cython_ext.draft.sources.corpus import Corpus
from draftmesh.errors import DraftmeshError
from draftmesh.services.ingest.learning import LearnedCorpora
from draftmesh.services.ingest.metrics import IngestMetrics
from draftmesh.services.ingest.settings import IngestSettings
from draftmesh.services.worker.corpora import CorpusLibrary
from draftmesh.shared.learning import Outputs
from draftmesh.shared.store import open_store
from draftmesh.shared.store.base import LEARNED, CorpusKey
from draftmesh.shared.tasks import repeating
from tests.harness.corpora import MODEL, publish, worker_info
from tests.harness.processes import until

TOKENIZER = Tokenizer(models.WordLevel({f"w{i}": i for i in range(100)}, "w0"))
FINGERPRINT = tokenizer_fingerprint(TOKENIZER)


@pytest.fixture
def settings(tmp_path):
    return IngestSettings(model=MODEL, data_dir=str(tmp_path), learn_tokens=1000, learn_interval_s=0.01)


@pytest.fixture
async def store(settings):
    async with open_store(settings) as store:
        yield store


def server(settings, *outputs, tenant=""):
    learned = LearnedCorpora(
        settings, FINGERPRINT, TOKENIZER.get_vocab_size(), IngestMetrics(CollectorRegistry(), MODEL)
    )
    learned.add(Outputs(FINGERPRINT, [(tenant, ids) for ids in outputs]))
    return learned


async def run_and_stop(learned, store):
    async with learned.rebuilding(store):
        pass


async def documents(store, folder, tenant=""):
    await store.fetch(await store.current(CorpusKey(model_name=MODEL, tenant=tenant, name=LEARNED)), folder / "copy")
    return [list(document) for document in Corpus.open(folder / "copy").iter_documents()]


async def test_the_oldest_outputs_make_room_and_tenants_stay_apart(settings, store, tmp_path):
    outputs = [[token] * 300 for token in range(5)]
    await run_and_stop(server(settings, *outputs[:3]), store)
    await run_and_stop(server(settings, [7, 8], [9], [5, 100], tenant="acme"), store)
    await run_and_stop(server(settings, *outputs[3:], outputs[4]), store)
    assert await documents(store, tmp_path) == outputs[2:]
    assert await documents(store, tmp_path, "acme") == [[7, 8]]


async def test_known_outputs_cause_no_rebuild(settings, store):
    await run_and_stop(server(settings, [1, 2], [3, 4]), store)
    before = await store.corpora(MODEL)
    await run_and_stop(server(settings, [1, 2]), store)
    assert await store.corpora(MODEL) == before != []


async def test_racing_servers_lose_nothing(settings, store, tmp_path):
    async def all_there():
        return [manifest.documents for manifest in await store.corpora(MODEL)] == [4]

    async def serve(token):
        async with server(settings, [token, token]).rebuilding(store):
            await until(all_there, "every server's output")

    await asyncio.gather(*map(serve, range(4)))
    assert sorted(await documents(store, tmp_path)) == [[token, token] for token in range(4)]


async def test_an_unreadable_corpus_is_set_aside(settings, store, tmp_path):
    (tmp_path / "noise").write_bytes(bytes(200))
    await publish(store, tmp_path / "noise", LEARNED)
    await run_and_stop(server(settings, [1, 2]), store)
    assert await documents(store, tmp_path) == [[1, 2]]
    _, aside = await store.corpora(MODEL)
    await store.fetch(aside, tmp_path / "aside")
    assert (aside.active, (tmp_path / "aside").read_bytes()) == (False, bytes(200))


async def test_a_flipped_bit_loses_nothing_while_a_worker_has_a_copy(settings, store, tmp_path):
    async def work():
        await library.refresh()
        await store.heartbeat(worker_info(corpus_ids=[manifest.key.id for manifest in library.manifests]))

    await run_and_stop(server(settings, [1, 2]), store)
    library = CorpusLibrary(store, MODEL, FINGERPRINT, tmp_path)
    await work()
    [path] = tmp_path.glob("store/*/snapshots/*")
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    async with repeating("worker", work, 0.02):
        await run_and_stop(server(settings, [3, 4]), store)
    assert await documents(store, tmp_path) == [[1, 2], [3, 4]]


def test_another_tokenizers_ids_are_refused(settings):
    with pytest.raises(DraftmeshError, match="tokenizer differs"):
        server(settings).add(Outputs("0" * 64, [("", [1, 2])]))

"""The prefix cache on disk, under an engine: the same bits for every kind of cache, and what may go wrong."""

import dataclasses
import errno
import functools
import os
import random
import threading
from array import array
from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from draftmesh.cython_ext.draft.source_names import SOURCES
from draftmesh.cython_ext.kv.block_index import BlockIndex
from draftmesh.cython_ext.kv.events import decode_batch
from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.draft.speculator import Speculator
from draftmesh.services.worker.draft.trained_head import TrainedHead
from draftmesh.services.worker.engine import page_pool
from draftmesh.services.worker.engine.disk import cache, files, restorer, warming
from draftmesh.services.worker.engine.disk.catalog import Catalog
from draftmesh.services.worker.engine.disk.shelf import Shelf
from draftmesh.services.worker.engine.engine import Engine, load_engine
from draftmesh.services.worker.heads import HeadSet
from draftmesh.services.worker.kv_publisher import KvPublisher
from draftmesh.services.worker.models.signature import model_signature
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.shared.drafting import new_drafter
from draftmesh.shared.model_files import open_model
from draftmesh.shared.model_files.gguf_files import GgufFiles
from draftmesh.shared.prefix_folder import PrefixFolder
from draftmesh.shared.priority import LOWEST_PRIORITY
from draftmesh.shared.wire import GenerateRequest, Sampling
from tests.harness.families import FAMILIES, add_mtp_head, family_model
from tests.harness.heads import random_head
from tests.harness.models import accepted_in, load, output_of, random_tokens, run_engine

KINDS = {
    "float32": ("llama", {}, None),
    "int16": ("llama", {}, "q8_0"),
    "gated delta": ("qwen3_5_moe_text", FAMILIES["qwen3_5_moe_text"], None),
    "convolution": ("lfm2", FAMILIES["lfm2"], "q8_0"),
    "sliding and shared": ("gemma4_text", FAMILIES["gemma4_text-small"], None),
    "only sliding": ("mistral", {"sliding_window": 40}, "q8_0"),
}
HEADS = Path(__file__).with_name("converted") / "heads"
PROMPT = random_tokens(random.Random(0), 330)


@pytest.fixture
def folder(tmp_path):
    return PrefixFolder(str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def model_of(tiny_model):
    return functools.cache(lambda kind: tiny_model(KINDS[kind][0], **KINDS[kind][1]))


@pytest.fixture
def start(model_of, folder):
    """Each call is a worker's start: a new engine with an empty cache in memory, on the same folder."""
    engines = []

    def start(kind="float32", *, disk=True, cap_gb=1.0, name="m", weights="w", budget=None, **capacity):
        runner = load(model_of(kind), threads=1, quantize=KINDS[kind][2])
        lower = {key: min(count, getattr(runner.capacity, key)) for key, count in capacity.items()}
        runner.capacity = dataclasses.replace(runner.capacity, **lower)
        settings = EngineSettings(max_batch_tokens=96, max_running=4)
        engine = Engine(runner, Speculator(new_drafter(settings), 20, None), None, frozenset(), settings)
        if disk:
            engine.use_disk(Shelf(folder, cap_gb, name, weights, runner, runner.cache_memory), 2)
            engine.disk.restorer._budget = budget
        engines.append(engine)
        return engine

    yield start
    for engine in engines:
        if engine.disk:
            engine.disk.writer.close()


def request_for(prompt, max_tokens=4, **fields):
    fields = {"may_learn": True, "sampling": Sampling(temperature=0)} | fields
    return GenerateRequest(prompt_ids=prompt, max_tokens=max_tokens, logprobs=3, **fields)


def bits_of(frames):
    return output_of(frames), [each for frame in frames for each in frame.logprobs]


def ask(engine, prompt=PROMPT, max_tokens=4, **fields):
    """Returns the cached tokens and the answer, once the disk has been written."""
    [frames] = run_engine(engine, [request_for(prompt, max_tokens, **fields)])
    assert not engine.disk or engine.disk.writer.wait(60)
    return frames[0].cached_tokens, bits_of(frames)


def stored(folder, kind="*"):
    return sorted(folder.root.glob(f"*/*.{kind}"), key=lambda path: int(path.name.partition("-")[0]))


def size_of(folder):
    return sum(path.stat().st_size for path in stored(folder))


def assert_all_is_free(engine):
    engine.flush()
    pool, capacity = engine.pool, engine.runner.capacity
    assert pool.available == capacity.pages
    if capacity.states or capacity.window:
        assert (len(pool._states._free), len(pool._window_pages._free)) == (capacity.states, capacity.window_pages)


@pytest.fixture
def gate(monkeypatch):
    """`gate("read")` makes the disk hang in that method, until the returned event is set."""
    opened = threading.Event()

    def gate(method):
        original = getattr(files.RecordBuffer, method)
        opened.reached = threading.Event()

        def hanging(*arguments):
            opened.reached.set()
            opened.wait(60)
            original(*arguments)

        monkeypatch.setattr(files.RecordBuffer, method, hanging)
        return opened

    yield gate
    opened.set()


@pytest.mark.parametrize("kind", KINDS)
def test_an_agents_turn_after_a_restart_has_the_bits_of_computing_it(start, folder, kind, monkeypatch):
    monkeypatch.setattr(files, "_RECORD_BYTES", 4096)  # A real model's state has many records.
    first = start(kind)
    _, (answer, _) = ask(first, max_tokens=150)
    assert first.counts.disk.written_bytes == size_of(folder) == folder.size_bytes()
    turn, second = PROMPT + answer + [7] * 30, start(kind)
    cached, bits = ask(second, turn, 40)
    assert bits == ask(start(kind, disk=False), turn, 40)[1]
    assert 480 - 64 < cached == second.counts.disk.restored_tokens
    assert first.counts.disk.written_bytes + second.counts.disk.written_bytes == size_of(folder)  # Each part once.
    assert ask(start(kind), PROMPT[:-4] + [8] * 20)[0] == 320  # The template rewrote the end of the first turn.
    assert_all_is_free(second)


@pytest.mark.parametrize("kind", ["int16", "gated delta", "sliding and shared"])
def test_a_crowd_with_evictions_cancellations_and_flushes_gets_the_same_bits(start, folder, kind, monkeypatch):
    monkeypatch.setattr(cache, "LEAST_PROMPT_TOKENS", 32)
    rng = random.Random(1)
    openings = [random_tokens(rng, 200) for _ in range(6)]
    prompts = [rng.choice(openings)[: rng.choice([70, 130, 200])] + random_tokens(rng, 3) for _ in range(24)]
    requests = [request_for(prompt, rng.randint(1, 60), tenant=rng.choice("ab")) for prompt in prompts]
    expected = run_engine(reference := start(kind, disk=False), requests)
    assert sum(map(accepted_in, expected)) > 50
    # A second turn reads the pages of the answer, into which accepted drafts were moved.
    turns = [
        request_for(each.prompt_ids + output_of(own) + [5], 3) for each, own in zip(requests, expected, strict=True)
    ]
    restored = 0
    for wanted, asked in (expected, requests), (run_engine(reference, turns), turns):
        engine, frames = start(kind, pages=45, states=6, window_pages=24), [[] for _ in asked]
        sequences = []
        while len(sequences) < len(asked) or not engine.idle:
            if len(sequences) < len(asked) and (engine.idle or rng.random() < 0.2):
                sequences.append(engine.admit(asked[len(sequences)], frames[len(sequences)].append))
                engine.add(sequences[-1])
            engine.step()
            if rng.random() < 0.01:
                engine.flush()
            if rng.random() < 0.05:
                engine.end(rng.choice(sequences[::3]))
        for kept in slice(1, None, 3), slice(2, None, 3):
            assert list(map(bits_of, frames[kept])) == list(map(bits_of, wanted[kept]))
        engine.close()
        restored += engine.counts.disk.restored_tokens
        assert not any(engine.counts.disk.failures.values())
        assert_all_is_free(engine)
    assert restored > 400


@pytest.mark.parametrize("proposer", ["mtp", "draft_model"])
def test_a_proposer_drafts_after_a_restored_prompt(tiny_model, folder, proposer, monkeypatch):
    monkeypatch.setattr("draftmesh.services.worker.engine.engine.open_draft_model", lambda name, *_: open_model(name))
    model = family_model(tiny_model, "qwen3_5_text", hidden_size=64)
    add_mtp_head(model)
    draft = str(model) if proposer == "draft_model" else None
    settings = EngineSettings(threads=1, fixed_draft=True, draft_tokens=4, draft_model=draft, kv_cache_gb=0.05)
    results = []
    for _ in range(2):
        engine = load_engine(open_model(str(model)), settings)
        engine.use_disk(Shelf(folder, 1, "m", "w", engine.runner, engine.runner.cache_memory), 1)
        [frames] = run_engine(engine, [request_for(PROMPT, 20)])
        results.append((frames[0].cached_tokens, bits_of(frames)))
        engine.close()
        assert SOURCES.index(proposer) in {source for frame in frames for source in frame.drafted}
    assert results == [(0, results[0][1]), (320, results[0][1])]


@pytest.mark.parametrize(("served", "head"), [("llama", "specforge"), ("gemma4", "assistant"), (None, None)])
def test_a_head_drafts_after_a_restored_prompt(tiny_chat_model, folder, served, head, monkeypatch):
    """The heads are an EAGLE-3 head, Gemma 4's assistant and a trained one."""
    monkeypatch.setattr(GgufFiles, "end_token_ids", frozenset())  # The converted models have no tokenizer.
    model = open_model(str(HEADS / f"{served}.gguf" if served else tiny_chat_model))
    draft = head and str(HEADS / head)
    settings = EngineSettings(threads=1, fixed_draft=True, draft_tokens=8, draft_model=draft, kv_cache_gb=0.05)
    results = []
    for _ in range(2):
        engine = load_engine(model, settings)
        engine.use_disk(Shelf(folder, 1, "m", "w", engine.runner, engine.runner.cache_memory), 1)
        if not head:
            engine.speculator.use_heads(HeadSet(shared=TrainedHead(random_head(model_signature(model)), settings)))
        [frames] = run_engine(engine, [request_for(PROMPT, 20, ignore_eos=True)])
        results.append((frames[0].cached_tokens, bits_of(frames)))
        engine.close()
        assert SOURCES.index("draft_model" if head else "head") in {each for frame in frames for each in frame.drafted}
    assert results == [(0, results[0][1]), (320, results[0][1])]


def test_a_new_worker_gets_memory_for_the_latest_prompt(start, monkeypatch):
    ask(start(), PROMPT + PROMPT)
    _, expected = ask(engine := start(), PROMPT[::-1])
    sizes, populate = [], warming._populate
    monkeypatch.setattr(warming, "_populate", lambda stop, memory: (sizes.append(len(memory)), populate(stop, memory)))
    warming._warm(threading.Event(), engine.disk.shelf)
    assert (sizes[-1], ask(engine, PROMPT[::-1])) == (20, (320, expected))


def test_only_the_same_scope_and_weights_hit(start, folder):
    ask(start(), scope="a")
    assert ask(start(), scope="a")[0] == 320
    assert [ask(start(), scope="b")[0], ask(start())[0], ask(start(weights="other"), scope="a")[0]] == [0, 0, 0]
    assert ask(start("int16"), scope="a")[0] == 0
    assert ask(start(), [PROMPT[0] ^ 1, *PROMPT[1:]], scope="a")[0] == 0


def test_a_context_that_changes_the_rope_has_a_shelf_of_its_own(tiny_model, folder):
    model = tiny_model("phi3", **FAMILIES["phi3"])
    runners = [load(model, max_model_len=length) for length in (400, 512, 600)]
    short, usual, long = (Shelf(folder, 1, "m", "w", each, each.cache_memory).path for each in runners)
    assert short == usual != long


def test_short_salted_and_background_prompts_are_not_stored(start, folder):
    ask(engine := start(), PROMPT[:255], 40)
    ask(engine, may_learn=False)
    ask(engine, priority=LOWEST_PRIORITY)
    assert not stored(folder)


def test_prompt_logprobs_are_computed_although_the_disk_has_the_prompt(start):
    ask(start())
    [frames] = run_engine(start(), [request_for(PROMPT, prompt_logprobs=True)])
    assert len(frames[0].prompt_logprobs) == len(PROMPT) - 1


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


DAMAGES = {
    "a bit of the content": lambda path, other: flip(path, 5000),
    "a bit of the label": lambda path, other: flip(path, 40),
    "cut short": lambda path, other: os.truncate(path, 5000),
    "empty": lambda path, other: os.truncate(path, 0),
    "another page": lambda path, other: path.write_bytes(other.read_bytes()),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_page_is_computed_and_written_again(start, folder, damage):
    _, expected = ask(start())
    pages = stored(folder)
    for index in 7, 12:
        DAMAGES[damage](pages[index], pages[3])
    engine = start()
    assert ask(engine) == (7 * 16, expected)
    assert engine.counts.disk.failures["damaged"] == 1
    assert ask(start()) == (320, expected)


def test_a_damaged_snapshot_falls_back_to_the_one_before(start, folder):
    _, expected = ask(start("gated delta"))
    flip(stored(folder, "state")[-1], -4096)
    engine = start("gated delta")
    assert ask(engine) == (64, expected)
    assert_all_is_free(engine)


def test_the_cap_evicts_the_least_recently_used_and_a_prefix_last(start, folder):
    prompts = [random_tokens(random.Random(seed), 330) for seed in range(3)]
    ask(start(), prompts[0])
    cap_gb = 2.5 * size_of(folder) / 2**30
    ask(start(cap_gb=cap_gb, name="another model"), prompts[1])
    ask(start(cap_gb=cap_gb), prompts[0])
    ask(start(cap_gb=cap_gb), prompts[2])
    assert size_of(folder) == folder.size_bytes() <= cap_gb * 2**30
    [left] = [usage.pages for usage in folder.usage() if usage.model_name == "another model"]
    assert [ask(start(), prompts[0])[0], ask(start(), prompts[2])[0]] == [320, 320]
    assert 5 * 16 < ask(start(name="another model"), prompts[1])[0] == 16 * left <= 160


def test_a_prompt_larger_than_the_cap_keeps_its_start(start, folder):
    ask(start())
    cap_gb = size_of(folder) / 2 / 2**30
    start(cap_gb=cap_gb).close()
    assert 0 < size_of(folder) <= cap_gb * 2**30
    ask(start(cap_gb=cap_gb))
    assert ask(start(cap_gb=cap_gb))[0] == 160


def test_the_cache_leaves_room_on_a_disk_that_fills(start, folder, monkeypatch):
    ask(start())
    size = size_of(folder)
    usage = lambda _: SimpleNamespace(total=2**40, free=2**30 + size - size_of(folder))  # noqa: E731
    monkeypatch.setattr("shutil.disk_usage", usage)
    ask(start(), PROMPT[::-1])
    assert size_of(folder) <= size
    assert ask(start(), PROMPT[::-1])[0] == 320


def test_a_file_system_without_direct_io_works(start, monkeypatch):
    def refusing(path, flags):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return os.open(path, flags, 0o600)

    monkeypatch.setattr(files, "open_private", refusing)
    assert [ask(start())[0], ask(start())[0]] == [0, 320]


def test_a_disk_whose_blocks_are_too_large_for_direct_io_works(start, monkeypatch):
    monkeypatch.setattr(files, "_BLOCK", 256)  # No disk has blocks this small.
    assert [ask(start())[0], ask(start())[0]] == [0, 320]


def test_a_slow_disk_is_not_read_again(start):
    ask(engine := start(budget=SimpleNamespace(row_s=lambda context: 1e-12)))
    cached = []
    for _ in range(2):
        engine.flush()
        cached.append(ask(engine)[0])
    assert (cached, engine.counts.disk.declined_reads) == ([320, 0], 1)


def test_streams_run_and_clients_leave_while_a_prefix_is_read(start, gate):
    _, expected = ask(start())
    engine, opened, frames, other = start(), gate("read"), [], []
    leaving, staying = (engine.admit(request_for(PROMPT), frames.append) for _ in range(2))
    for sequence in leaving, staying, engine.admit(request_for([1, 2], 30), other.append):
        engine.add(sequence)
    while len(output_of(other)) < 30:
        engine.step()
    assert (frames, engine.waiting) == ([], 2)
    engine.end(leaving)
    opened.set()
    run_engine(engine, [])
    assert (frames[0].cached_tokens, bits_of(frames), engine.counts.disk.restored_tokens) == (320, expected, 320)
    assert_all_is_free(engine)


def test_a_priority_orders_the_reads_of_its_own_tenant_only(start):
    asked = [("a", 1), ("b", 0), ("a", -2), ("a", -5), ("c", 0)]
    requests = [
        request_for([number, *PROMPT], 30, tenant=tenant, scope=tenant) for number, (tenant, _) in enumerate(asked)
    ]
    run_engine(engine := start(), requests)
    engine.close()
    engine, order = start(), []
    read = engine.disk.restorer._start
    engine.disk.restorer._start = lambda wish, *rest: order.append(wish.sequence.tokens[0]) or read(wish, *rest)
    run_engine(engine, [replace(each, priority=priority) for each, (_, priority) in zip(requests, asked, strict=True)])
    assert order == [1, 3, 4, 2, 0]


@pytest.mark.parametrize("kind", ["float32", "gated delta", "sliding and shared"])
def test_background_work_gives_up_its_pages_for_a_read(start, kind):
    ask(start(kind), PROMPT[:300])
    batch = [request_for([number] * 100, 40, priority=1) for number in range(3)]
    expected = run_engine(start(kind, disk=False), [*batch, request_for(PROMPT)])
    engine, frames = start(kind, pages=30), [[] for _ in expected]
    for request, own in zip(batch, frames, strict=False):
        engine.add(engine.admit(request, own.append))
    while not all(frames[:-1]):
        engine.step()
    engine.add(engine.admit(request_for(PROMPT), frames[-1].append))
    engine.step()
    assert engine.disk.restorer._current.reading.done.wait(60)
    run_engine(engine, [])
    assert (frames[-1][0].cached_tokens, list(map(bits_of, frames))) == (288, list(map(bits_of, expected)))
    assert_all_is_free(engine)


def test_a_step_that_fails_while_a_snapshot_is_read_harms_no_waiting_request(start, folder, gate, monkeypatch):
    _, expected = ask(engine := start("gated delta"))
    engine.pool._snapshots.clear()  # The pages stay in memory, so only the state is read.
    opened, frames = gate("read"), []
    engine.add(engine.admit(request_for(PROMPT), frames.append))
    engine.add(engine.admit(request_for([1, 2]), lambda frame: None))
    with monkeypatch.context() as patch:
        patch.setattr(engine.speculator, "draft", None)
        engine.step()
    opened.set()
    run_engine(engine, [])
    assert (bits_of(frames), engine.counts.failures) == (expected, 1)
    assert_all_is_free(engine)


def test_a_request_does_not_wait_for_a_disk_that_hangs(start, gate, monkeypatch):
    _, expected = ask(start())
    for name in "_LEAST_PATIENCE_S", "_UNTIMED_PATIENCE_S", "_GRACE_S":
        monkeypatch.setattr(restorer, name, 0.02)
    engine, opened, frames = start(), gate("read"), []
    engine.add(engine.admit(request_for(PROMPT), frames.append))
    while len(output_of(frames)) < 4:
        engine.step()
    assert (frames[0].cached_tokens, bits_of(frames)) == (0, expected)
    opened.set()
    run_engine(engine, [])
    assert_all_is_free(engine)


def test_a_page_that_is_reused_before_it_is_written_is_left_out(start, folder, gate):
    engine, opened = start(pages=24), gate("write")
    [frames] = run_engine(engine, [request_for(PROMPT)])
    assert opened.reached.wait(60)
    run_engine(engine, [request_for(random_tokens(random.Random(5), 380), may_learn=False)])
    opened.set()
    engine.close()
    assert (stored(folder), engine.counts.disk.skipped_writes) == ([], 1)
    assert ask(start()) == (0, bits_of(frames))


@pytest.mark.parametrize(
    ("kind", "pages", "patience_s", "waits"),
    [
        ("float32", 200, 1e9, True),
        ("float32", 200, 0, False),
        ("float32", 40, 1e9, False),
        ("convolution", 200, 1e9, False),
    ],
)
def test_writes_wait_for_the_answer_unless_they_could_be_lost(
    start, folder, monkeypatch, kind, pages, patience_s, waits
):
    monkeypatch.setattr(cache, "_PATIENCE_S", patience_s)
    engine = start(kind, pages=pages)
    engine.add(engine.admit(request_for(PROMPT), lambda frame: None))
    for _ in range(3):
        engine.step()
    assert engine.disk.writer.wait(60)
    assert (stored(folder) == []) == waits
    run_engine(engine, [])
    assert engine.disk.writer.wait(60)
    assert len(stored(folder, "page")) == 20


def test_writes_do_not_wait_if_the_pool_would_evict_rather_than_grow(start, folder, monkeypatch):
    monkeypatch.setattr(page_pool, "_KEPT_REQUESTS", 1)  # One request stands for a crowd that fills the prefix cache.
    monkeypatch.setattr(cache, "_PATIENCE_S", 1e9)
    engine = start(pages=200, prefix_pages=24)
    engine.add(engine.admit(request_for(PROMPT), lambda frame: None))
    for _ in range(3):
        engine.step()
    assert engine.disk.writer.wait(60)
    assert stored(folder)


@pytest.mark.parametrize("is_cancelled", [True, False])
def test_a_prompt_is_written_if_its_request_ends_while_it_is_preempted(start, monkeypatch, is_cancelled):
    monkeypatch.setattr(cache, "_PATIENCE_S", 1e9)
    engine, frames = start(pages=200), []
    engine.add(sequence := engine.admit(request_for(PROMPT, 100), frames.append))
    while not frames:
        engine.step()
    for number in range(4):
        engine.add(engine.admit(request_for([number], 100, priority=-1), lambda frame: None))
    engine.step()
    assert sequence in engine.scheduler.waiting
    if is_cancelled:
        engine.end(sequence)
    engine.close()
    assert ask(start()) == (320, ask(start(disk=False))[1])
    run_engine(engine, [])
    assert_all_is_free(engine)


def test_a_request_from_before_an_erasure_writes_nothing_more(start, folder, monkeypatch):
    monkeypatch.setattr(cache, "_PATIENCE_S", 0)
    engine = start()
    for prompt in PROMPT, PROMPT[::-1]:
        engine.add(engine.admit(request_for(prompt, 40), lambda frame: None))
    engine.step()
    engine.step()
    assert engine.disk.writer.wait(60)
    assert folder.erase("m") > 0
    ask(engine, [1])
    assert {path.name for path in folder.root.iterdir()} == {"lock", "ledger"}


def test_the_files_are_private_and_no_other_file_is_deleted(start, folder):
    folder.root.mkdir(parents=True)
    folder.root.chmod(0o777)
    folder.root.parent.chmod(0o755)
    ask(engine := start("sliding and shared"))
    assert all(path.stat().st_mode & 0o077 == 0 for path in [folder.root, *folder.root.rglob("*")])
    assert folder.root.parent.stat().st_mode & 0o777 == 0o755
    foreign = [place / "1-notes.page" for place in (folder.root.parent, folder.root, engine.disk.shelf.path)]
    for path in foreign:
        path.write_text("mine")
    folder.tidy(1)
    folder.erase()
    assert (folder.usage(), [path.read_text() for path in foreign]) == ([], ["mine"] * 3)


def test_a_folder_that_cannot_be_kept_private_is_refused(folder, tmp_path):
    folder.root.parent.mkdir()
    folder.root.symlink_to(tmp_path)
    with pytest.raises(DraftmeshError, match="own folder, and no link"):
        folder.prepare()
    (tmp_path / "file").touch()
    with pytest.raises(DraftmeshError, match=r"Cannot use --cache-dir .*file"):
        PrefixFolder(str(tmp_path / "file")).prepare()


@pytest.mark.parametrize("kind", ["float32", "convolution", "sliding and shared"])
def test_kv_events_claim_exactly_what_comes_from_disk(start, kind, monkeypatch):
    monkeypatch.setattr(cache, "LEAST_PROMPT_TOKENS", 1)
    engine, index, rng = start(kind, cap_gb=0.002), BlockIndex(16), random.Random(1)
    source, catalog, texts, reused = index.add_source("pod", 0, "m"), Catalog(engine.disk.shelf), [[1]], 0
    publisher = KvPublisher(SimpleNamespace(model_name="m"), lambda: "http://pod")
    publisher._send = lambda payload: index.apply(source, decode_batch(payload))
    for _ in range(30):
        text = rng.choice(texts[-4:])[:500]
        prompt = text[: rng.choice([len(text), rng.randint(0, len(text))])] + random_tokens(rng, rng.randint(1, 150))
        claimed = 32 * index.score("m", array("I", prompt[:-1]), cache_salt="s").get("pod", 0)  # The disk weighs 0.5.
        assert not index.score("m", array("I", prompt))
        cached, (output, _) = ask(engine, prompt, rng.randint(1, 40), scope="s")
        assert cached == claimed
        reused += cached
        texts.append(prompt + output)
        engine.flush()
        if (blocks := catalog.changed_blocks(at_once=True)) is not None:
            publisher.publish_disk(blocks)
        if rng.random() < 0.2:
            publisher.publish([None])
    assert reused > 1000
    assert not index.skips

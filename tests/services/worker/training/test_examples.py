"""The files of examples, and their cap."""

import mmap
import random
import resource
import signal
import stat
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.training.example_store import ExampleStore, read_tally
from draftmesh.services.worker.training.examples import (
    encode,
    example_files,
    hash_of,
    is_held_out,
    normalized,
    read_examples,
)
from tests.harness.examples import contents, random_example

RECORD_BYTES = len(encode(random_example(0)))


@pytest.fixture
def folder_of(tmp_path):
    def folder(tenant, kind="traffic"):
        (tmp_path / tenant).mkdir(exist_ok=True)
        return tmp_path / tenant / f"{kind}-0"

    return folder


def ids_in(folder):
    return [example.id for example in read_examples(folder)]


def test_examples_come_back_whole_private_and_mapped(folder_of):
    examples, folder = [random_example(seed, 1 + seed, seed % 4) for seed in range(9)], folder_of("ann")
    for part in examples[:4], examples[4:]:
        ExampleStore("traffic", 1 << 30).add(folder, "ann", part)
    read = read_examples(folder)
    assert list(map(contents, read)) == list(map(contents, examples))
    assert isinstance(read[0].states.base.base.obj, mmap.mmap)
    assert all(example.states.flags.aligned for example in read)
    assert (read_tally(folder).tenant, read_tally(folder).tokens) == ("ann", 45)
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o600}
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_damage_costs_only_the_examples_that_it_touches(tmp_path):
    examples, rng = [random_example(5 * seed) for seed in range(6)], random.Random(0)
    whole = b"".join(map(encode, examples))
    for _ in range(300):
        data, record = bytearray(whole), rng.randrange(6)
        data[record * RECORD_BYTES + rng.randrange(rng.choice([48, RECORD_BYTES]))] ^= 1 << rng.randrange(8)
        end = rng.choice([len(data), rng.randrange(len(data))])
        (tmp_path / "0.examples").unlink(missing_ok=True)
        (tmp_path / "0.examples").write_bytes(data[:end])
        intact = [each for place, each in enumerate(examples[: end // RECORD_BYTES]) if place != record]
        assert list(map(contents, read_examples(tmp_path))) == list(map(contents, intact))


def test_a_full_disk_loses_only_the_new_examples(folder_of):
    store, folder = ExampleStore("traffic", 1 << 30), folder_of("ann")
    store.add(folder, "ann", [random_example(0)])
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (RECORD_BYTES + 1001, limits[1]))
    try:
        with pytest.raises(DraftmeshError, match=r"Cannot keep examples in .*: file too large"):
            store.add(folder, "ann", [random_example(5)])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    store.add(folder, "ann", [random_example(10)])
    assert ids_in(folder) == [0, 10]
    assert read_examples(folder)[1].states.flags.aligned


def test_rejected_rows_go_first_and_then_the_oldest_of_any_tenant(folder_of):
    cap = 64 * RECORD_BYTES
    store, folders = ExampleStore("traffic", cap), [folder_of("ann"), folder_of("bob")]
    ExampleStore("run", cap).add(run := folder_of("ann", "run"), "ann", [random_example(1)])

    def fill(seeds):
        for seed in seeds:
            store.add(folders[seed % 2], "", [random_example(5 * seed)])
            assert sum(path.stat().st_size for folder in folders for path in example_files(folder)) <= cap
        return sorted((example for folder in folders for example in read_examples(folder)), key=lambda each: each.id)

    first = fill(range(64))
    kept = fill(range(64, 90))
    assert [example.id // 5 for example in kept] == list(range(90))
    rows = [len(example.tokens) for example in kept]
    assert (rows[:40], rows[-20:]) == ([10] * 40, [20] * 20)
    assert contents(kept[3]) == contents(random_example(15).without_rejected())
    kept = [example.id // 5 for example in fill(range(90, 200))]
    assert (kept[0] > 70, kept[-110:]) == (True, list(range(90, 200)))
    assert contents(first[0]) == contents(random_example(0))  # A reader keeps what has been removed under it.
    assert ids_in(run) == [1]


def test_writers_share_a_folder(folder_of):
    folder = folder_of("ann")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda seed: ExampleStore("traffic", 1 << 20).add(folder, "", [random_example(seed)]), range(40)))
    assert (sorted(ids_in(folder)), read_tally(folder).tokens) == (list(range(40)), 400)


def test_a_deleted_folder_is_not_made_again(tmp_path):
    with pytest.raises(DraftmeshError, match="no such file"):
        ExampleStore("traffic", 1 << 20).add(tmp_path / "ann" / "traffic-0", "ann", [random_example(0)])
    assert not (tmp_path / "ann").exists()


def test_the_rule_that_holds_text_out_never_changes():
    assert hash_of([1, 2, 3]) == 7764052002911021640
    assert hash_of([1], [2, 3]) != hash_of([1, 2], [3])
    assert sum(is_held_out(hash_of([7, number])) for number in range(10_000)) == pytest.approx(500, abs=60)


def test_the_largest_activations_fit_float16():
    states = np.array([[3e8, -4e8], [0, 0]], np.float32)
    assert normalized(states) == pytest.approx(np.array([[0.6, -0.8], [0, 0]]) * 2**0.5, abs=1e-3)

"""Several runs of `up` on one data folder."""

import asyncio
import shutil

from safetensors.numpy import load_file, save_file

from tests.harness.calls import answer, is_drafted, listed
from tests.harness.processes import Service, until, until_healthy


def up(model, folder, *flags):
    common = ["--served-model-name", "tiny", "--data-dir", folder / "data", "--fixed-draft", "--draft-tokens", 15]
    return Service(folder, "up", "--model", model, *common, "--threads", 1, *flags)


async def test_runs_with_other_weights_never_answer_for_each_other(tiny_chat_model, tmp_path):
    other = shutil.copytree(tiny_chat_model, tmp_path / "other")
    weights = load_file(other / "model.safetensors")
    save_file(weights | {"lm_head.weight": weights["lm_head.weight"][::-1].copy()}, other / "model.safetensors")
    with (
        up(tiny_chat_model, tmp_path, "--log-format=json") as first,
        up(other, tmp_path, "--log-format=json") as second,
    ):
        await until_healthy(first, second)
        await until(
            lambda: first.log().count("worker is ready") == second.log().count("worker is ready") == 2,
            "both to see both",
        )
        texts = [set(await asyncio.gather(*(answer(run, temperature=0) for _ in range(10)))) for run in (first, second)]
    assert (len(texts[0]), len(texts[1]), len(texts[0] | texts[1])) == (1, 1, 2)


async def test_a_dropped_corpus_stays_stored_and_a_broken_store_stops_no_start(tiny_chat_model, tmp_path):
    corpus = tmp_path / "answer.txt"
    with up(tiny_chat_model, tmp_path) as run:
        await until_healthy(run)
        corpus.write_text(text := await answer(run))
    for flags, active in (["--corpus", corpus, "--shared"], True), ([], False):
        with up(tiny_chat_model, tmp_path, *flags) as run:
            await until(lambda run=run: "curl" in run.log(), "the greeting")
            [stored] = (await listed(run)).values()
            assert (stored["active"], stored["shared"], await is_drafted(run)) == (active, active, active)

    # A file in a folder's place fails every write, as a full or read-only disk does, and also for root.
    [pointer] = tmp_path.glob("data/store/*/pointers/*")
    pointer.write_text("{")
    for name in pointer.parents[1] / "workers", tmp_path / "data/scratch", tmp_path / "data/secrets":
        shutil.rmtree(name)
        name.touch()
    with up(tiny_chat_model, tmp_path, "--corpus", corpus) as run:
        await until(lambda: "curl" in run.log(), "the greeting")
        assert await answer(run) == text
        assert "could not be updated" in run.log()

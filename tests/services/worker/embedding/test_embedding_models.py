"""Every kind of embedding and reranking model against transformers, and against itself in other batches."""

import json
import random
import shutil
from functools import cache
from pathlib import Path

import msgspec
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from draftmesh.cython_ext.cpu.program import instruction_sets
from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.embedding.job import Job
from draftmesh.services.worker.embedding.scheduler import Scheduler
from draftmesh.shared.wire import EmbedRequest
from tests.harness.encoders import (
    LENGTH,
    TINY,
    load_runner,
    random_request,
    results_of,
    save_tiny,
    transformers_results,
)

CONVERTED = Path(__file__).with_name("converted")
LENGTHS = 1, 2, 16, 17, 33, 127, 128, 129, LENGTH  # These end on and beside a page, a panel and a split of attention.
QWEN3_PAGE_GB = 2 * 16 * 2 * 32 * 4 / 2**30  # Two layers' keys and values for 16 tokens, in float32.


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives a tiny model's folder and its module."""
    parent = tmp_path_factory.mktemp("encoders")
    return cache(lambda name: (parent / name, save_tiny(name, parent)))


def only(request, indexes, **changes):
    segments = [request.second_segments[index] for index in indexes] if request.second_segments else []
    inputs = [request.inputs[index] for index in indexes]
    return msgspec.structs.replace(request, inputs=inputs, second_segments=segments, **changes)


def alone(runner, request):
    return np.concatenate([results_of(runner, only(request, [index]))[0] for index in range(len(request.inputs))])


@pytest.mark.parametrize("name", TINY)
def test_a_model_agrees_with_transformers(saved, name):
    (folder, model), request = saved(name), random_request(name, LENGTHS)
    expected = transformers_results(name, model, folder, request)
    assert expected.std(axis=0).min() > 1e-3
    for instruction_set in instruction_sets():
        [results] = results_of(load_runner(folder, instruction_set=instruction_set), request)
        np.testing.assert_allclose(results, expected, atol=5e-5, err_msg=instruction_set)


@pytest.mark.parametrize("name", ["bert", "xlm-roberta", "xlm-roberta-reranker", "nomic-bert", *list(TINY)[-4:-1]])
def test_a_gguf_from_llama_cpps_converter_is_the_model_that_it_was_made_from(name):
    # The converter drops the position of XLM-RoBERTa's padding token, whose id is 1.
    [results] = results_of(load_runner(CONVERTED / f"{name}.gguf"), random_request(name, LENGTHS, lowest_id=2))
    np.testing.assert_allclose(results, load_file(CONVERTED / "results.safetensors")[name], atol=5e-5)


@pytest.mark.parametrize("name", ["bert", "bert-odd", "nomic-bert", "qwen3-embedding"])
def test_quantized_results_are_close_and_equal_on_every_instruction_set_with_fma(saved, name):
    (folder, _), request = saved(name), random_request(name, LENGTHS)
    [plain] = results_of(load_runner(folder), request)
    results = {
        each: results_of(load_runner(folder, quantize="q8_0", instruction_set=each), request)[0]
        for each in instruction_sets()
    }
    for rounded in results.values():
        assert 0 < np.linalg.norm(rounded - plain) < 0.05 * np.linalg.norm(plain)
    assert len({each.tobytes() for instruction_set, each in results.items() if instruction_set != "portable"}) <= 1


@pytest.mark.parametrize("quantize", [None, "q8_0", "q4_0"])
@pytest.mark.parametrize("name", ["bert", "bert-odd", "bert-reranker", "nomic-bert", "qwen3-reranker"])
def test_an_input_has_the_same_bits_alone_and_in_any_batch(saved, name, quantize):
    (folder, _), rng = saved(name), random.Random(1)
    request = random_request(name, [*LENGTHS, *(rng.randint(1, 60) for _ in range(20))])
    expected = alone(load_runner(folder, quantize=quantize), request)
    for threads, tokens, texts in (1, 2000, None), (2, 100, 3), (5, None, None):
        runner = load_runner(folder, quantize=quantize, threads=threads, max_batch_tokens=tokens, max_running=texts)
        choices = [rng.choices(range(len(expected)), k=rng.randint(1, 20)) for _ in range(4)]
        requests = [only(request, indexes, tenant=rng.choice("ab")) for indexes in choices]
        for indexes, results in zip(choices, results_of(runner, *requests), strict=True):
            assert results.tobytes() == expected[indexes].tobytes()


def test_attention_that_is_cut_along_its_keys_changes_no_bit(saved):
    """One head and many threads make the plan cut its blocks."""
    (folder, _), request = saved("xlm-roberta-last"), random_request("xlm-roberta-last", [LENGTH])
    [expected], [results] = (results_of(load_runner(folder, threads=threads), request) for threads in (1, 8))
    assert results.tobytes() == expected.tobytes()


def sharing(prefix_length, lengths, seed):
    prefix, *suffixes = random_request("qwen3-reranker", [prefix_length, *lengths], seed).inputs
    return EmbedRequest(inputs=[prefix + suffix for suffix in suffixes])


def test_a_decoder_computes_the_prefix_of_a_requests_inputs_once(saved):
    runner, request = load_runner(saved("qwen3-reranker")[0]), sharing(70, [30] * 10, seed=0)
    scheduler, job = Scheduler(runner, lambda *_: None), Job(request, 1)
    scheduler.add(job)
    while not scheduler.idle:
        scheduler.step()
    assert scheduler.counts.rows == 100 + 9 * (100 - 64)
    assert job.results.tobytes() == alone(runner, request).tobytes()


@pytest.mark.parametrize("seed", range(5))
def test_a_decoder_whose_cache_holds_one_input_serves_many_requests_and_loses_no_page(saved, seed):
    (folder, _), rng = saved("qwen3-reranker"), random.Random(seed)
    runner, reference = load_runner(folder, kv_cache_gb=10 * QWEN3_PAGE_GB, max_batch_tokens=48), load_runner(folder)
    assert runner.max_length == 160
    requests = [sharing(rng.randint(1, 80), rng.choices([0, 1, 20, 80], k=4), rng.random()) for _ in range(8)]
    ended, jobs = [], [Job(request, 1) for request in requests]
    scheduler, cancelled = Scheduler(runner, lambda job, failure: ended.append(job)), jobs[0]
    for job in jobs:
        scheduler.add(job)
        scheduler.step()
    scheduler.cancel(cancelled)
    while not scheduler.idle:
        scheduler.step()
    assert set(ended) >= set(jobs[1:])
    for request, job in list(zip(requests, jobs, strict=True))[1:]:
        assert job.results.tobytes() == alone(reference, request).tobytes()
    longest = sharing(160, [0], seed)
    assert results_of(runner, longest)[0].tobytes() == alone(reference, longest).tobytes()


def edited(saved, name, tmp_path, edit):
    folder = shutil.copytree(saved(name)[0], tmp_path / name)
    save_file(edit(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    return folder


def test_the_names_and_buffers_of_old_checkpoints_are_understood(saved, tmp_path):
    def as_tensorflow(tensors):
        renamed = {
            "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
            for name, tensor in tensors.items()
        }
        return renamed | {"bert.embeddings.position_ids": np.arange(LENGTH)[None]}

    folders, request = (saved("bert")[0], edited(saved, "bert", tmp_path, as_tensorflow)), random_request("bert", [9])
    assert np.array_equal(*(results_of(load_runner(folder), request) for folder in folders))


@pytest.mark.parametrize(
    ("name", "added", "removed"),
    [
        ("bert", "encoder.layer.0.attention.self.distance_embedding.weight", None),
        ("nomic-bert", "encoder.layers.0.attn.Wqkv.bias", None),
        ("bert-reranker", None, "bert.pooler.dense.weight"),
        ("bert-reranker", None, "classifier.weight"),
        ("qwen3-reranker-untied", None, "lm_head.weight"),
    ],
)
def test_a_tensor_too_many_or_too_few_is_named(saved, tmp_path, name, added, removed):
    def edit(tensors):
        return (
            tensors | {added: np.ones(3, np.float32)} if added else {n: t for n, t in tensors.items() if n != removed}
        )

    with pytest.raises(DraftmeshError, match=(added or removed).removeprefix("bert.")):
        load_runner(edited(saved, name, tmp_path, edit))


def test_a_result_that_is_not_finite_fails_only_its_own_request(saved, tmp_path):
    def damage(tensors):
        tensors["embeddings.word_embeddings.weight"][7] = np.nan
        return tensors

    runner, failures = load_runner(edited(saved, "bert", tmp_path, damage)), {}
    requests = [EmbedRequest(inputs=[tokens]) for tokens in ([8, 7, 9] * 9, [8, 9])]
    scheduler, (bad, good) = Scheduler(runner, failures.__setitem__), (Job(request, 64) for request in requests)
    for job in bad, good:
        scheduler.add(job)
    scheduler.step()
    assert (failures[bad].status, failures[good]) == (500, None)
    # The second time, the short input lies in the page where the damaged one was.
    assert np.array_equal(good.results, results_of(runner, requests[1])[0])


@pytest.mark.parametrize(
    ("name", "path", "changes", "message"),
    [
        ("bert", "config.json", {"num_attention_heads": 8}, "head size that is a multiple of 16"),
        ("qwen3-embedding", "1_Pooling/config.json", {"pooling_mode": "mean"}, "pooled by its last token"),
    ],
)
def test_what_the_kernels_lack_is_refused(saved, tmp_path, name, path, changes, message):
    folder = shutil.copytree(saved(name)[0], tmp_path / name)
    (folder / path).write_text(json.dumps(json.loads((folder / path).read_text()) | changes))
    with pytest.raises(DraftmeshError, match=message):
        load_runner(folder)

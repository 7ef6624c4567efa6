"""The real engine on the Triton kernels, with samples made on the device."""

import dataclasses
import gc
import weakref

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from transformers import AutoModelForCausalLM

from benchmarks.gpu import new_engine
from draftmesh.cython_ext.draft.source_names import SOURCES
from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.draft.tree import Tree
from draftmesh.services.worker.engine.engine import Engine
from draftmesh.services.worker.models.decoder import LAST_LAYER
from draftmesh.services.worker.models.families import read_config
from draftmesh.services.worker.runners import generic
from draftmesh.services.worker.runners.batch import Batch
from draftmesh.services.worker.runners.cache_plan import plan_capacity
from draftmesh.services.worker.runners.cuda.kernels import CudaKernels
from draftmesh.services.worker.runners.cuda.loading import build_model
from draftmesh.services.worker.runners.cuda.runner import padded_sizes
from draftmesh.services.worker.runners.cuda.stream import Stream
from draftmesh.services.worker.runners.output import DeviceSamples, HostLogits, StepOutput
from draftmesh.services.worker.runners.select import load_model
from draftmesh.services.worker.sampling.grammar import GrammarCompiler, GrammarState
from draftmesh.services.worker.sampling.sampler import Sampler
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.services.worker.weights import open_weights
from draftmesh.shared.model_files import open_model
from draftmesh.shared.wire import UNDRAFTED, Failure, GenerateRequest, Grammar, ProcessorCall, Sampling, Step
from tests.harness.models import accepted_in, load, output_of, patched, prefilled_logits, run_engine

SETTINGS = EngineSettings(kv_cache_gb=0.001, max_model_len=64, max_batch_tokens=12, draft_tokens=2, fixed_draft=True)
REQUESTS = [
    GenerateRequest(prompt_ids=[5], max_tokens=4, sampling=Sampling(temperature=0)),
    GenerateRequest(prompt_ids=[9], max_tokens=3, seed=3, logprobs=2, sampling=Sampling(repetition_penalty=1.5)),
    GenerateRequest(
        prompt_ids=[4],
        output_ids=[7],
        max_tokens=4,
        seed=-1,
        min_tokens=2,
        sampling=Sampling(top_p=0.8, top_k=30, frequency_penalty=2, logit_bias={7: 3}),
    ),
    # Its prompt takes two chunks.
    GenerateRequest(prompt_ids=list(range(9)), max_tokens=2, sample_index=2, sampling=Sampling(top_n_sigma=2)),
]


@pytest.fixture(scope="module")
def folder(tiny_model):
    return tiny_model(num_hidden_layers=1, hidden_size=32, num_attention_heads=2, num_key_value_heads=1)


def build(folder, device, dtype):
    files = open_model(str(folder))
    return build_model(read_config(files.config), open_weights(files), SETTINGS, device, dtype)


@pytest.fixture
def model(folder, device, dtype):
    return build(folder, device, dtype)


def sampling_on_host(runner):
    return patched(runner, run=lambda batch, _: runner.run(batch))


def test_outputs_equal_the_host_samplers_with_and_without_drafts_in_one_read_per_step(model, monkeypatch):
    on_the_host = new_engine(sampling_on_host(model), SETTINGS, None)
    expected = run_engine(on_the_host, [replace(request, speculation=False) for request in REQUESTS])
    reads, read = [], Stream.read
    monkeypatch.setattr(Stream, "read", lambda self, *tensors: reads.append(len(tensors)) or read(self, *tensors))
    for speculation in (False, True):
        requests = [
            replace(request, speculation=speculation, prediction_ids=request.output_ids + output_of(frames))
            for request, frames in zip(REQUESTS, expected, strict=True)
        ]
        engine = new_engine(model, SETTINGS, None)
        reads.clear()
        for frames, wanted in zip(run_engine(engine, requests), expected, strict=True):
            assert output_of(frames) == output_of(wanted)
            assert [p for frame in frames for p in frame.logprobs] == [p for frame in wanted for p in frame.logprobs]
            assert bool(accepted_in(frames)) == speculation
        assert len(reads) == engine.counts.steps
        assert max(reads) == 2  # The samples, and the logits of one request.


@pytest.mark.parametrize(
    "fields",
    [
        {"logprobs": 0},
        {"prompt_logprobs": True},
        {"sampling": Sampling(logits_processors=[ProcessorCall("no_repeat_ngram", {"size": 2})])},
    ],
)
def test_what_the_kernel_lacks_is_sampled_on_the_host(fields):
    assert not Sampler(REQUESTS[0]).needs_logits
    assert Sampler(replace(REQUESTS[0], **fields)).needs_logits


def test_a_grammar_is_enforced_on_the_device_even_where_no_mask_can_be_made_ahead(
    tiny_chat_model, device, dtype, monkeypatch
):
    files, model = open_model(str(tiny_chat_model)), build(tiny_chat_model, device, dtype)

    def output(model, request):
        speculator = new_engine(model, SETTINGS, None).speculator
        engine = Engine(
            model, speculator, GrammarCompiler(files, model.vocab_size, frozenset({2})), frozenset({2}), SETTINGS
        )
        return run_engine(engine, [request])[0]

    request = GenerateRequest(prompt_ids=[5], max_tokens=6, grammar=Grammar("start: /[a-c]{2}x/", "p"))
    expected = output_of(output(sampling_on_host(model), request))
    monkeypatch.delattr(Sampler, "sample")
    request = replace(request, prediction_ids=expected)
    assert (output_of(frames := output(model, request)), len(frames)) == (expected, 2)
    banning = replace(request, sampling=Sampling(logit_bias={expected[2]: -100}))
    assert "No token is left at output position 2" in output(model, banning)[-1].message
    masks = GrammarState.bitmasks_after
    monkeypatch.setattr(
        GrammarState, "bitmasks_after", lambda self, paths: masks(self, [[]]) + [None] * (len(paths) - 1)
    )
    assert (output_of(frames := output(model, request)), len(frames)) == (expected, 4)


def test_the_host_does_not_wait_for_a_chunk_that_gives_no_logits(model, monkeypatch):
    reads, read = [], Stream.read
    monkeypatch.setattr(Stream, "read", lambda self, *tensors: reads.append(1) or read(self, *tensors))
    engine, request = new_engine(model, SETTINGS, None), replace(REQUESTS[0], prompt_ids=list(range(40)), max_tokens=1)
    [frames] = run_engine(engine, [request])
    assert (engine.counts.steps, len(reads)) == (4, 1)
    assert output_of(frames) == [prefilled_logits(model, request.prompt_ids, 12)[-1].argmax()]


def test_the_weights_outlive_the_capture(folder, device, dtype, monkeypatch):
    matrices, load_matrix = [], CudaKernels.load_matrix
    monkeypatch.setattr(Stream, "capture", lambda *_: print)  # Like a graph, it keeps nothing that the launches used.

    def watched(*arguments):
        matrices.append(weakref.ref(matrix := load_matrix(*arguments)))
        return matrix

    monkeypatch.setattr(CudaKernels, "load_matrix", watched)
    model = build(folder, device, dtype)
    gc.collect()
    assert [matrix() is not None for matrix in matrices] == [True] * 5
    del model


def test_a_fault_that_loses_the_device_ends_the_engine(model):
    def fault(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    failing = patched(model, run=fault)
    assert isinstance(run_engine(new_engine(failing, SETTINGS, None), REQUESTS[:1])[0][0], Failure)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        run_engine(new_engine(patched(failing, check_device=fault), SETTINGS, None), REQUESTS[:1])


def test_top_tokens_are_recycled_as_whole_rows_are(model):
    rng, tree = np.random.default_rng(0), Tree([7, 9], [-1, 0], [0, 0], [0.5, 0.5])
    steps = rng.normal(0, 3, (2, 3, model.vocab_size)).astype(np.float32)

    def drafts(stand_in):
        engine = new_engine(model, dataclasses.replace(SETTINGS, draft_tokens=12), None)
        sequence = engine.admit(replace(REQUESTS[0], max_tokens=20), print)
        for logits in steps:
            engine.speculator.draft([sequence], 0, 12)
            engine.speculator.accept(sequence, tree, stand_in(logits), Step(tokens=[9], sources=[UNDRAFTED]), 0)
        return engine.speculator.draft([sequence], 0, 12)

    def top(logits):
        ids = np.argsort(-logits)[:, :8].astype(np.int32)
        return DeviceSamples([0] * 3, ids, np.take_along_axis(logits, ids, 1))

    [whole] = drafts(HostLogits)
    assert SOURCES.index("recycled") in whole.sources
    assert drafts(top) == [whole]


def test_logits_that_are_not_finite_fail_the_request(model):
    spoiled = DeviceSamples([-1], np.zeros((1, 8), np.int32), np.zeros((1, 8), np.float32))
    engine = new_engine(patched(model, run=lambda *_: StepOutput([spoiled], None)), SETTINGS, None)
    frames = run_engine(engine, [replace(REQUESTS[0], speculation=False)])
    assert frames == [[Failure("The model produced logits that are not finite.")]]


def test_hidden_states_are_those_of_the_cpu_kernels(tiny_model, device, dtype):
    folder, layers = tiny_model(hidden_size=32, num_attention_heads=2, num_key_value_heads=1), (1, LAST_LAYER)
    files, batch = open_model(str(folder)), Batch(1)
    batch.add([0], 0, [5, 9, 4], outputs=1)
    runner = build_model(read_config(files.config), open_weights(files), SETTINGS, device, dtype, layers)
    output, expected = runner.run(batch), load(folder, layers, device="cpu").run(batch)
    for layer in layers:
        wanted = expected.hidden([0, 2], layer)
        assert np.linalg.norm(output.hidden([0, 2], layer) - wanted) < 4 * torch.finfo(dtype).eps * np.linalg.norm(
            wanted
        )
    assert np.array_equal(output.logits, build(folder, device, dtype).run(batch).logits)


def test_every_batch_has_a_graph_of_about_its_size():
    assert padded_sizes(16) == [1, 2, 4, 8, 16]
    assert padded_sizes(300) == [1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 300]


def test_the_cache_takes_the_spare_memory_unless_it_is_given_a_size():
    assert plan_capacity(EngineSettings(), 2**20, 4096, spare_gb=2.0).max_model_len == 2048
    assert plan_capacity(EngineSettings(kv_cache_gb=1), 2**20, 4096, spare_gb=2.0).max_model_len == 1024
    with pytest.raises(DraftmeshError, match=r"holds a KV cache of 0 tokens.*--max-batch-tokens"):
        plan_capacity(EngineSettings(), 2**20, 4096, spare_gb=0.0)


@pytest.mark.parametrize(
    ("stage", "setting"),
    [("__init__", "--max-batch-tokens"), ("load_matrix", "--model"), ("allocate_cache", "lower --kv-cache-gb")],
)
def test_running_out_of_memory_names_the_setting(folder, device, dtype, monkeypatch, stage, setting):
    def exhausted(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    monkeypatch.setattr(CudaKernels, stage, exhausted)
    with pytest.raises(DraftmeshError, match=setting):
        build(folder, device, dtype)


def test_the_generic_path_takes_the_attention_kernel_if_it_can(folder, device, dtype, monkeypatch):
    def load_in(dtype):
        network = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager")
        monkeypatch.setattr(generic, "_load_network", lambda *_: network.to(device))
        return generic.load_generic_model(folder, SETTINGS, device.type, kernel=True)

    monkeypatch.delattr(generic, "PagedStep")
    assert load_in(dtype).fingerprint.startswith("generic-triton/")  # Loading checks a tree against eager attention.
    with pytest.raises(DraftmeshError, match="cannot run this model's attention"):
        load_in(torch.float32)


@pytest.mark.parametrize("implementation", ["auto", "fast"])
def test_a_missing_gpu_is_named(folder, implementation):
    with pytest.raises(DraftmeshError, match="Cannot use --device cuda:99"):
        load_model(open_model(str(folder)), EngineSettings(device="cuda:99", implementation=implementation))


@pytest.mark.gpu
def test_a_cache_larger_than_the_gpu_names_the_setting(folder):
    with pytest.raises(DraftmeshError, match="lower --kv-cache-gb"):
        load_model(open_model(str(folder)), EngineSettings(implementation="fast", kv_cache_gb=1e4))


@pytest.mark.gpu
@pytest.mark.parametrize(("implementation", "path"), [("auto", "generic"), ("fast", "fast")])
def test_the_gpu_is_the_default_and_the_kernels_need_the_flag(folder, implementation, path):
    model = load_model(open_model(str(folder)), dataclasses.replace(SETTINGS, implementation=implementation))
    assert model.fingerprint.startswith(path)
    assert "/cuda/" in model.fingerprint
    [frames] = run_engine(new_engine(model, SETTINGS, None), REQUESTS[:1])
    assert len(output_of(frames)) == 4

"""The trainer's parts against slow references, and heads that are trained on tiny models' answers."""

import itertools
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from draftmesh.cython_ext.draft.source_names import SOURCES
from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.draft.trained_head import TrainedHead
from draftmesh.services.worker.engine.engine import load_engine
from draftmesh.services.worker.heads import HeadSet
from draftmesh.services.worker.models.signature import model_signature
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.services.worker.training import trainer, vocabulary
from draftmesh.services.worker.training.dataset import Dataset
from draftmesh.services.worker.training.evaluation import hit_rate, tokens_per_step
from draftmesh.services.worker.training.network import Pass, Sizes, initial_parameters
from draftmesh.services.worker.training.optimizer import AdamW
from draftmesh.services.worker.training.trainer import train_head
from draftmesh.shared.head_file import HeadFile, HeadRecord, read_head, write_head
from draftmesh.shared.model_files import open_model
from draftmesh.shared.wire import GenerateRequest, Sampling
from tests.harness.examples import answers_of, random_example
from tests.harness.families import FAMILIES, family_model
from tests.harness.models import load, output_of, run_engine

SETTINGS = EngineSettings(fixed_draft=True, draft_tokens=5, kv_cache_gb=0.05, threads=1)


@pytest.fixture(scope="module")
def files(tiny_chat_model):
    return open_model(str(tiny_chat_model))


@pytest.fixture(scope="module")
def examples(tiny_chat_model):
    return answers_of(load(tiny_chat_model, threads=1), 416)


def as_head(files, arrays, layers, folder):
    record = HeadRecord(model=model_signature(files), hidden_layers=layers, training_tokens=0, hit_rate=0)
    write_head(folder / "head", HeadFile(record, arrays))
    return TrainedHead(read_head(folder / "head"), SETTINGS)


def test_the_gradients_are_those_of_finite_differences():
    rng = np.random.default_rng(0)
    shapes = initial_parameters(Sizes(hidden=6, layers=2, width=5, inner=7, blocks=2), rng)
    parameters = {name: rng.normal(0, 0.5, values.shape) for name, values in shapes.items()}
    inputs = rng.normal(size=(4, 2, 6)), rng.normal(size=(3, 6)), np.array([0, 1, 1, 2, 2, 0])
    weights = rng.normal(size=(6, 6))

    def run(parameters):
        masks = np.random.default_rng(1)
        return Pass(parameters, *inputs, lambda like: 2.0 * masks.integers(2, size=like.shape))

    gradients = run(parameters).gradients(weights)
    assert gradients.keys() == parameters.keys()
    for name, values in parameters.items():
        direction = rng.normal(size=values.shape)
        ahead, behind = (run(parameters | {name: values + step * direction}).output for step in (1e-6, -1e-6))
        assert np.vdot(gradients[name], direction) == pytest.approx(np.vdot(ahead - behind, weights) / 2e-6, rel=1e-5)


def test_the_optimizer_is_torchs_adamw():
    rng = np.random.default_rng(0)
    ours = AdamW({"matrix": rng.standard_normal((300, 200), np.float32)})
    matrix = torch.nn.Parameter(torch.tensor(ours.parameters["matrix"]))
    theirs = torch.optim.AdamW([matrix], 0.01, betas=(0.9, 0.95), weight_decay=0.1)
    for _ in range(5):
        matrix.grad = torch.tensor(gradient := rng.standard_normal(matrix.shape, np.float32))
        theirs.step()
        ours.step({"matrix": gradient}, 0.01)
    assert np.abs(ours.parameters["matrix"] - matrix.detach().numpy()).max() < 1e-5


def test_a_true_state_gives_the_models_own_logprobs(files, examples):
    data = Dataset(examples[:40])
    known, rows = vocabulary.Vocabulary(files, data), np.arange(500)
    logits = data.standardized(rows, -1) @ known.output.T + known.bias
    top = np.take_along_axis(
        logits - np.logaddexp.reduce(logits, 1, keepdims=True), known.columns[data.top_ids[rows]], 1
    )
    assert np.abs(top - data.top_logprobs[rows]).mean() < 0.05


@pytest.mark.parametrize(("common", "tolerance"), [(1024, 1e-5), (10, 0.06)])
def test_the_sampled_softmax_is_the_full_one_on_average(files, examples, monkeypatch, common, tolerance):
    monkeypatch.setattr(vocabulary, "_COMMON", common)
    monkeypatch.setattr(vocabulary, "_RANDOM", 80)
    data, rng, rows = Dataset(examples[:40]), np.random.default_rng(0), np.arange(0, 400, 50)
    known = vocabulary.Vocabulary(files, data)
    states = torch.tensor(rng.standard_normal((len(rows), 72), np.float32), requires_grad=True)
    bias = torch.tensor(rng.standard_normal(len(known.ids), np.float32) / 4, requires_grad=True)
    logprobs = (states @ torch.tensor(known.output).T + torch.tensor(known.bias) + bias).log_softmax(1)
    wanted = torch.tensor(data.top_logprobs[rows]).softmax(1)
    loss = -(wanted * logprobs.gather(1, torch.tensor(known.columns[data.top_ids[rows]]))).sum(1).mean()
    loss.backward()
    arguments = states.detach().numpy(), bias.detach().numpy(), data.top_ids[rows], data.top_logprobs[rows], rng
    samples = zip(*(known.cross_entropy(*arguments) for _ in range(200)), strict=True)
    for own, expected in zip(samples, (loss.detach(), states.grad, bias.grad), strict=True):
        assert np.linalg.norm(np.mean(own, 0) - expected.numpy()) < tolerance * np.linalg.norm(expected.numpy())


def test_the_rows_of_all_examples_form_one_forest():
    parts = [random_example(seed, path_rows=seed + 1) for seed in range(4)]
    data, start = Dataset(parts), 0
    for part in parts:
        for row, parent in enumerate(part.parents):
            assert data.parents[start + row] == (start + parent if parent >= 0 else -1)
            assert data.children[start + row] == next(iter(start + np.flatnonzero(part.parents == row)), -1)
            assert np.array_equal(data.states(np.array([start + row]))[0], part.states[row])
        start += len(part.tokens)


def test_the_kernels_compute_the_network_that_was_trained(files, examples, tmp_path):
    data = Dataset(examples[:40])
    training, rng = trainer._Training(files, data), np.random.default_rng(0)
    parameters, known = training._optimizer.parameters, training._vocabulary
    for name in ("to_model", "to_model_bias", "token_bias"):
        parameters[name] += rng.normal(0, 0.1, parameters[name].shape)
    parameters["to_model_bias"][-2:] = 3, -2
    rows, columns = np.arange(60), rng.integers(len(known.ids) + 1, size=120)
    estimates = Pass(parameters, data.standardized(rows), known.embedding, columns).output
    expected = estimates @ known.output.T + known.bias + 10 * parameters["token_bias"]

    runner = as_head(files, training.arrays(), (1, -1), tmp_path).runner
    at_roots, nodes = zip(*runner.run_roots(data.states(rows), columns[:60].tolist()), strict=True)
    logits = np.array([*at_roots, *(each for each, _ in runner.run_children(nodes, columns[60:].tolist()))])
    logits, expected = (each - each.mean(1, keepdims=True) for each in (logits, expected))
    # Rounding the weights to 4 bits leaves this much.
    assert (np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1)).max() < 0.25


def test_a_head_learns_and_speeds_up_answers_that_it_has_not_seen_without_changing_them(files, examples, tmp_path):
    held_out, training = examples[:16], examples[16:]
    head = as_head(files, train_head(files, training, checkpoint=tmp_path / "checkpoint"), (1, -1), tmp_path)
    assert hit_rate(head, held_out) > 0.25
    assert tokens_per_step(head, held_out, []) > 1.03 * tokens_per_step(None, held_out, [])

    requests = [
        GenerateRequest(
            prompt_ids=[7, 8, seed], max_tokens=40, seed=seed, ignore_eos=True, sampling=Sampling(temperature=seed % 2)
        )
        for seed in range(8)
    ]
    engine = load_engine(files, SETTINGS)
    engine.speculator.use_heads(HeadSet(shared=head))
    drafted, plain = (
        run_engine(engine, requests),
        run_engine(load_engine(files, replace(SETTINGS, draft_tokens=0)), requests),
    )
    assert list(map(output_of, drafted)) == list(map(output_of, plain))
    assert sum(step.sources.count(SOURCES.index("head")) for frames in drafted for step in frames) > 20


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_can_have_a_head(tiny_model, tmp_path, family):
    folder = family_model(tiny_model, family)
    files, runner = open_model(str(folder)), load(folder, threads=1)
    examples = answers_of(runner, 32)
    arrays = train_head(files, examples, checkpoint=tmp_path / "checkpoint")
    head = TrainedHead(HeadFile(SimpleNamespace(hidden_layers=runner.head_layers), arrays), SETTINGS)
    commonest = np.bincount(np.concatenate([example.top_ids[1:, 0] for example in examples])).max() / (32 * 39)
    assert hit_rate(head, examples) >= commonest * 0.9


def test_a_stopped_training_goes_on_to_the_same_head(files, examples, tmp_path, monkeypatch):
    def train(examples, stop_at=2):
        shares = []

        def report(progress):
            shares.append(progress.done)
            if progress.done > stop_at:
                raise KeyboardInterrupt

        return train_head(files, examples, checkpoint=path, report=report), shares

    path, some = tmp_path / "checkpoint", examples[:40]
    whole, shares = train(some)
    monkeypatch.setattr(trainer, "_CHECKPOINT_EVERY_S", 0)
    with pytest.raises(KeyboardInterrupt):
        train(some, stop_at=0.5)
    halfway = path.read_bytes()
    resumed, later = train(some)
    assert later == [share for share in shares if share > 0.5][1:]
    assert all(np.array_equal(whole[name], resumed[name]) for name in whole)
    assert path.stat().st_mode & 0o777 == 0o600
    for content, others in (halfway, examples[1:41]), (halfway[:-9], some), (b"junk", some):
        path.write_bytes(content)
        assert train(others)[1] == shares


def test_a_checkpoint_does_not_bring_a_deleted_folder_back(files, examples, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "_CHECKPOINT_EVERY_S", 0)
    train_head(files, examples[:30], checkpoint=tmp_path / "deleted" / "checkpoint")
    assert not list(tmp_path.iterdir())


def test_training_keeps_to_its_time(files, examples, tmp_path, monkeypatch):
    clock, shares = itertools.count(), []
    monkeypatch.setattr(trainer, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    train_head(files, examples, checkpoint=tmp_path / "c", seconds=11, report=lambda now: shares.append(now.done))
    assert shares == pytest.approx(np.arange(1, 11) / 10)


def test_too_little_text_is_refused(files, examples, tmp_path):
    with pytest.raises(DraftmeshError, match="needs 1,000 tokens to train on, and there are 80"):
        train_head(files, examples[:2], checkpoint=tmp_path / "checkpoint")

"""The sampling kernel against the CPU's sampler."""

import itertools
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from draftmesh.cython_ext.sampling.logits import likeliest_tokens, noise_key
from draftmesh.services.worker.runners.cuda import sampling
from draftmesh.services.worker.runners.cuda.edits import apply_edits
from draftmesh.services.worker.runners.cuda.stream import Stream
from draftmesh.services.worker.sampling.grammar import GrammarCompiler
from draftmesh.services.worker.sampling.sampler import Sampler, choose
from draftmesh.shared.model_files import open_model
from draftmesh.shared.wire import GenerateRequest, Grammar, Sampling

SAMPLINGS = [
    Sampling(temperature=0),
    Sampling(),
    Sampling(temperature=0.3),
    Sampling(temperature=50, top_n_sigma=1.5),
    Sampling(temperature=5, top_k=7),
    Sampling(temperature=5, top_k=10**12),
    Sampling(temperature=3, top_p=0.3),
    Sampling(temperature=3, min_p=0.5),
    Sampling(temperature=4, top_n_sigma=3, top_k=40, top_p=0.7, min_p=0.1),
]


def rows_of(size, rng):
    """Returns rows of three kinds: spread out, negative with many ties, and mostly banned."""
    spread = rng.normal(0, 3, size)
    return np.array([spread, np.round(spread) - 20, np.where(rng.random(size) < 5 / size, spread, -np.inf)], np.float32)


def run_kernel(device, rows, samplings, keys):
    rules = [
        (*sampling.rule_of(s, rows.shape[1]), k & 0xFFFFFFFF, k >> 32) for s, k in zip(samplings, keys, strict=True)
    ]
    results = torch.full((len(rows), sampling.RESULT_WIDTH), -7, dtype=torch.int32, device=device)
    padded = torch.nn.functional.pad(torch.from_numpy(rows), (0, 3), value=99).to(device)
    sampling.sample_token(padded[:, :-3], torch.tensor(rules, dtype=torch.float64, device=device), results)
    return sampling.unpack(results.cpu().numpy())


def check_against_cpu(device, size, repeats):
    rng = np.random.default_rng(size)
    cases = [case for _ in range(repeats) for case in itertools.product(rows_of(size, rng), SAMPLINGS)]
    rows, samplings = np.array([row for row, _ in cases]), [settings for _, settings in cases]
    rows[:, 1] = np.maximum(rows[:, 1], -30)  # No row is wholly banned.
    keys = [noise_key(-5, 1, position) for position in range(len(rows))]
    tokens, top_ids, top_logits = run_kernel(device, rows, samplings, keys)
    expected = [choose(row, int(row.argmax()), *rest) for row, *rest in zip(rows, samplings, keys, strict=True)]
    assert tokens == expected
    assert (np.array(tokens) != rows.argmax(1)).mean() > 0.3
    for row, ids, logits in zip(rows, top_ids, top_logits, strict=True):
        finite = [token for token in likeliest_tokens(row, sampling.RANKS) if np.isfinite(row[token])]
        missing = sampling.RANKS - len(finite)
        assert ids.tolist() == finite + [size] * missing
        assert logits.tolist() == row[finite].tolist() + [-np.inf] * missing


def test_samples_and_top_tokens_equal_the_cpu_samplers(device, monkeypatch):
    monkeypatch.setattr(sampling, "_MAX_BLOCK", 64)  # Several blocks, and top tokens that share a lane.
    check_against_cpu(device, 150, repeats=1)


@pytest.mark.gpu
def test_samples_equal_the_cpu_samplers_on_a_real_vocabulary():
    check_against_cpu("cuda", 128256, repeats=20)


def test_a_row_without_a_finite_maximum_has_no_sample(device):
    rows = np.zeros((4, 40), np.float32)
    rows[0, 7], rows[1, 39], rows[2], rows[3, 5] = np.nan, np.inf, -np.inf, 100
    tokens, top_ids, _ = run_kernel(device, rows, [Sampling(top_p=0.5)] * 4, range(4))
    assert tokens == [-1, -1, -1, 5]
    assert ((top_ids >= 0) & (top_ids <= 40)).all()


def test_edits_give_the_bits_of_the_host_samplers_logits(device, tiny_chat_model):
    rng, size = np.random.default_rng(0), 259
    compiler = GrammarCompiler(open_model(str(tiny_chat_model)), size, frozenset({2}))
    paths = [[], [70], [71], [70, 70], [70, 70, 72], [70, 70, 72, 2]]
    for case in range(24):
        fields = {
            "logit_bias": {90: 1.1, 70: -0.3, 5: -100},
            "repetition_penalty": 1.3,
            "frequency_penalty": 0.7,
            "presence_penalty": -0.1,
        }
        settings = Sampling(**{name: value for name, value in fields.items() if rng.random() < 0.5})
        request = GenerateRequest(
            prompt_ids=[72, 9, 9], output_ids=[71, 73, 73], max_tokens=9, min_tokens=case % 3 * 2 + 1, sampling=settings
        )

        def sampler(path, request=request, has_grammar=case % 2, suppressed=frozenset([70, 74][: case // 8])):
            output = request.output_ids + path
            mask = compiler.start(Grammar("start: /[a-k]+/", "p"), output, "") if has_grammar else None
            return Sampler(replace(request, output_ids=output), frozenset({2}), mask=mask, suppressed=suppressed)

        rows = rng.normal(0, 3, (1 + len(paths), size)).astype(np.float32)
        expected = [rows[0], *(sampler(path)._adjusted(row.copy()) for path, row in zip(paths, rows[1:], strict=True))]
        logits = torch.tensor(rows, device=device)
        if edits := sampler([]).edits(paths):
            assert None not in edits.masks
            apply_edits(logits, {1: edits}, Stream(device).upload)
        assert np.array_equal(logits.cpu().numpy(), expected)


def test_it_compiles_for_ampere_and_hopper():
    command = [sys.executable, "-m", "tests.gpu.compile_sampling", "80", "90"]
    ptx = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}, text=True)
    assert re.findall(r"^\.target (sm_\d+)", ptx, re.MULTILINE) == ["sm_80", "sm_80", "sm_90", "sm_90"]

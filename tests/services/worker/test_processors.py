import random

import numpy as np
import pytest

from draftmesh.errors import DraftmeshError
from draftmesh.processors import LogitsProcessor
from draftmesh.services.worker.sampling.processors import BUILT_IN, GuardedProcessor, load_processors
from draftmesh.services.worker.sampling.sampler import Sampler
from draftmesh.shared.wire import GenerateRequest, ProcessorCall, Sampling


def test_no_repeat_ngram_bans_what_would_repeat_an_ngram_of_the_output():
    rng = random.Random(0)
    for _ in range(500):
        size, output = rng.randint(1, 5), rng.choices(range(3), k=rng.randrange(25))
        grams = {tuple(output[start : start + size]) for start in range(len(output))}
        expected = [len(output) >= size and tuple([*output, token][-size:]) in grams for token in range(3)]
        processor = GuardedProcessor(ProcessorCall("no_repeat_ngram", {"size": size}), BUILT_IN)
        logits = processor(np.zeros(3, np.float32), np.arange(3, dtype=np.int32), np.array(output, np.int32))
        assert np.isneginf(logits).tolist() == expected


def test_recent_penalties_see_only_their_window():
    rng = random.Random(0)
    for _ in range(300):
        prompt, output = rng.choices(range(6), k=rng.randint(1, 8)), rng.choices(range(6), k=rng.randrange(8))
        last_n, logits = rng.choice([None, 1, 3, 9, 99]), [rng.uniform(-3, 3) for _ in range(6)]
        recent = (prompt + output)[::-1][:last_n]
        expected = [
            (logit / 1.5 if logit > 0 else logit * 1.5) - 0.5 - 0.25 * recent.count(token) if token in recent else logit
            for token, logit in enumerate(logits)
        ]
        args = {"last_n": last_n, "repetition": 1.5, "presence": 0.5, "frequency": 0.25}
        processor = GuardedProcessor(ProcessorCall("recent_penalties", args), BUILT_IN)
        found = processor(np.array(logits, np.float32), np.array(prompt, np.int32), np.array(output, np.int32))
        assert found.tolist() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("args", [{}, {"size": 0}, {"size": True}, {"size": "3"}, {"size": 3, "window": 9}])
def test_bad_arguments_are_refused(args):
    with pytest.raises(DraftmeshError, match="Bad arguments for the processor no_repeat_ngram") as refusal:
        GuardedProcessor(ProcessorCall("no_repeat_ngram", args), BUILT_IN)
    assert (refusal.value.status, refusal.value.param) == (400, "logits_processors")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda logits, ids: 1 / 0, "failed"),
        (lambda logits, ids: ids.fill(1), "failed"),
        (lambda logits, ids: None, "returned the shape"),
        (lambda logits, ids: logits[1:], "returned the shape"),
        (lambda logits, ids: logits + [0, np.nan, 0], "returned NaN"),  # noqa: RUF005
        (lambda logits, ids: logits + np.inf, "returned NaN or"),
    ],
)
def test_a_faulty_processor_is_named(body, message):
    class Faulty(LogitsProcessor, frozen=True):
        def __call__(self, logits, prompt_ids, output_ids):
            return body(logits, prompt_ids)

    request = GenerateRequest(prompt_ids=[0], max_tokens=1, sampling=Sampling(logits_processors=[ProcessorCall("odd")]))
    with pytest.raises(DraftmeshError, match=f"The processor odd {message}"):
        Sampler(request, allowed={"odd": Faulty}).sample(np.zeros(3, np.float32))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent", "No installed package registers --allow-processor absent; installed are: .*broken"),
        ("broken", "cannot be loaded from no_such_module:Thing"),
        ("plain", "is not a subclass of LogitsProcessor"),
        ("twice", "Several packages register"),
    ],
)
def test_a_processor_that_cannot_be_loaded_is_one_sentence_and_matters_only_if_allowed(
    tmp_path, monkeypatch, name, message
):
    packages = {"one": "broken = no_such_module:Thing\nplain = math:sqrt\ntwice = a:A", "two": "twice = b:B"}
    for package, entries in packages.items():
        folder = tmp_path / f"{package}-1.dist-info"
        folder.mkdir()
        (folder / "entry_points.txt").write_text(f"[draftmesh.logits_processors]\n{entries}\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert load_processors(["no_repeat_ngram"]) == BUILT_IN
    with pytest.raises(DraftmeshError, match=message):
        load_processors([name])

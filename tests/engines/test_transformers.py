import random

import pytest
import torch
import transformers

from draftmesh import Corpus, DraftmeshError
from draftmesh.engines.transformers import Speculate
from tests.harness.families import FAMILIES
from tests.harness.models import random_tokens

PROMPT = torch.tensor([[token + 3 for token in random_tokens(random.Random(0), 30) if token < 90] * 2])
LENGTH = {"max_new_tokens": 60, "min_new_tokens": 60}
MODELS = {"llama": {}, "mistral": {"sliding_window": 9}, "bloom": {}, "lfm2": FAMILIES["lfm2"]}


def network(tiny_model, name="llama"):
    return transformers.AutoModelForCausalLM.from_pretrained(tiny_model(name, **MODELS[name]), dtype=torch.float32)


@pytest.mark.parametrize(
    ("name", "drafts", "trees"),
    [("llama", True, True), ("mistral", True, False), ("bloom", True, False), ("lfm2", False, False)],
)
def test_the_output_is_plain_generates(tiny_model, name, drafts, trees):
    model, speculate, masks = network(tiny_model, name), Speculate(draft_tokens=12), []
    options = LENGTH | {"repetition_penalty": 1.2, "return_dict_in_generate": True, "output_scores": True}
    plain = model.generate(PROMPT, **options)
    for _ in range(2):
        speculate.steps = 0
        ours = model.generate(PROMPT, custom_generate=speculate, **options)
        assert torch.equal(ours.sequences, plain.sequences)
        assert torch.allclose(torch.cat(ours.scores), torch.cat(plain.scores), atol=1e-3)
        assert ours[-1].get_seq_length() == plain[-1].get_seq_length()
        model.register_forward_pre_hook(
            lambda _, __, inputs: masks.append("attention_mask" in inputs), with_kwargs=True
        )
    assert (speculate.steps < 30, any(masks)) == (drafts, trees)


def test_samples_stops_and_streams_are_plain_generates_too(tiny_model, tmp_path):
    model = network(tiny_model)
    torch.manual_seed(0)
    plain = model.generate(PROMPT, do_sample=True, **LENGTH)[0, PROMPT.shape[1] :].tolist()
    end = next(token for place, token in enumerate(plain) if plain.index(token) == place > 30)
    speculate, streamed = Speculate([Corpus.build([plain, [*plain[:5], 5000]], tmp_path / "a.sam")]), []
    streamer = type(
        "Streamer", (), {"put": lambda _, ids: streamed.append(ids), "end": lambda _: streamed.append(None)}
    )()
    torch.manual_seed(0)
    ours = model.generate(
        PROMPT,
        do_sample=True,
        max_new_tokens=60,
        eos_token_id=end,
        suppress_tokens=[2],
        custom_generate=speculate,
        stream_to=streamer,
    )
    expected = plain[: plain.index(end) + 1]
    assert ours[0, PROMPT.shape[1] :].tolist() == torch.cat(streamed[1:-1]).tolist() == expected
    assert speculate.steps < len(expected) - 10


def test_what_it_cannot_do_is_refused(tiny_model):
    model = network(tiny_model)
    for prompt, options, cause in (
        (PROMPT.repeat(2, 1), {}, "more than one sequence"),
        (PROMPT, {"num_beams": 2}, "beam search"),
        (PROMPT, {"attention_mask": (PROMPT[0, 0] != PROMPT).long()}, "padded"),
    ):
        with pytest.raises(DraftmeshError, match=cause):
            model.generate(prompt, custom_generate=Speculate(), max_new_tokens=3, **options)

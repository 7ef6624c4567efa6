import inspect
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


@pytest.fixture(scope="module")
def chat(tiny_chat_model):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_chat_model, dtype=torch.float32)
    return model, transformers.PreTrainedTokenizerFast.from_pretrained(
        tiny_chat_model, bos_token="<|im_start|>", pad_token="<|pad|>"
    )


def letters(batch, ids):
    return list(range(67, 93))


def test_a_stop_string_ends_a_draft_and_the_streamer_prints(chat, capsys):
    model, tokenizer = chat
    speculate, options = Speculate(draft_tokens=12), {"max_new_tokens": 60, "prefix_allowed_tokens_fn": letters}
    whole = tokenizer.decode(model.generate(PROMPT, custom_generate=speculate, **options)[0, PROMPT.shape[1] :])
    stop = max((whole[start : start + 3] for start in range(40)), key=whole.index)
    expected = whole[: whole.index(stop) + 3]
    capsys.readouterr()
    for loop in None, speculate:
        speculate.steps, streamer = 0, transformers.TextStreamer(tokenizer, skip_prompt=True)
        output = model.generate(
            PROMPT, custom_generate=loop, stop_strings=stop, tokenizer=tokenizer, streamer=streamer, **options
        )
        assert tokenizer.decode(output[0, PROMPT.shape[1] :]) == expected
        assert capsys.readouterr().out == expected + "\n"
    assert speculate.steps < len(expected) / 2


ARGUMENTS = [
    {"token_healing": True},
    {"generation_config": transformers.GenerationConfig(no_repeat_ngram_size=3)},
    {"logits_processor": [transformers.RepetitionPenaltyLogitsProcessor(1.5)]},
    {"stopping_criteria": [lambda ids, scores, **_: torch.tensor([ids.shape[1] > PROMPT.shape[1] + 8])]},
    {"prefix_allowed_tokens_fn": letters},
    {"guidance_scale": 2, "negative_prompt_ids": PROMPT[:, :5], "negative_prompt_attention_mask": torch.ones(1, 5)},
    {"watermarking_config": transformers.WatermarkingConfig(bias=3)},
    {"do_sample": True, "top_p": 0.9, "temperature": 0.5},
    {"position_ids": torch.arange(PROMPT.shape[1])[None]},
    {"prompt_lookup_num_tokens": 3},
    {"prefill_chunk_size": 7},
    {"cache_implementation": "static"},
    {"use_cache": False},
]


@pytest.mark.parametrize("arguments", ARGUMENTS, ids=lambda arguments: next(iter(arguments)))
def test_an_argument_of_generate_has_its_usual_effect(chat, arguments):
    model, tokenizer = chat
    speculate, outputs = Speculate(draft_tokens=12), []
    for loop in None, speculate, speculate:  # The second call drafts from the first.
        torch.manual_seed(0)
        output = model.generate(PROMPT, custom_generate=loop, tokenizer=tokenizer, max_new_tokens=20, **arguments)
        outputs.append(output.tolist())
    assert outputs[0] == outputs[1] == outputs[2]


def test_every_parameter_of_generate_is_tested():
    elsewhere = {"self", "inputs", "kwargs", "custom_generate", "streamer", "assistant_model", "synced_gpus"}
    assert inspect.signature(transformers.GenerationMixin.generate).parameters.keys() <= elsewhere.union(*ARGUMENTS)


@pytest.mark.parametrize("name", ["llama", "mistral"])
@pytest.mark.parametrize("repeats_the_cached", [True, False])
def test_a_callers_cache_carries_over_to_the_next_turn(tiny_model, name, repeats_the_cached):
    model, speculate, outputs = network(tiny_model, name), Speculate(draft_tokens=12), []
    for loop in None, speculate, speculate:
        cache = transformers.DynamicCache(config=model.config)
        options = LENGTH | {"custom_generate": loop, "cache": cache}
        second = torch.cat([model.generate(PROMPT, **options), PROMPT[:, :9]], -1)
        assert cache.get_seq_length() == second.shape[1] - 10
        ids = second if repeats_the_cached else second[:, -10:]
        outputs.append(model.generate(ids, attention_mask=torch.ones_like(second), **options).tolist())
    assert outputs[0] == outputs[1] == outputs[2]


def test_a_window_slides_with_a_cache_that_does_not_know_of_it(tiny_model):
    model, speculate = network(tiny_model, "mistral"), Speculate(draft_tokens=12)
    plain = model.generate(PROMPT, **LENGTH)
    for _ in range(2):
        ours = model.generate(PROMPT, custom_generate=speculate, cache=transformers.DynamicCache(), **LENGTH)
        assert torch.equal(ours, plain)


def test_what_it_cannot_do_is_refused(tiny_model):
    model = network(tiny_model)
    for prompt, options, cause in (
        (PROMPT.repeat(2, 1), {}, "more than one sequence"),
        (PROMPT, {"num_beams": 2}, "beam search"),
        (PROMPT, {"attention_mask": (PROMPT[0, 0] != PROMPT).long()}, "padded"),
        (PROMPT, {"penalty_alpha": 0.6, "top_k": 4}, "contrastive search"),
        (PROMPT, {"dola_layers": "high"}, "dola"),
        (PROMPT, {"force_words_ids": [[5]]}, "constrained"),
        (PROMPT, {"assistant_model": model}, "assistant_model"),
        (PROMPT, {"synced_gpus": True}, "synced_gpus"),
        (PROMPT, {"position_ids": 2 * torch.arange(PROMPT.shape[1])[None]}, "position_ids"),
        (PROMPT, {"inputs_embeds": model.get_input_embeddings()(PROMPT)}, "inputs_embeds"),
    ):
        with pytest.raises(DraftmeshError, match=cause):
            model.generate(prompt, custom_generate=Speculate(), max_new_tokens=3, **options)

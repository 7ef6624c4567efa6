"""Files in Ollama's terms against the same models as llama.cpp's converter wrote them."""

import random
from pathlib import Path

import gguf
import numpy as np
import pytest

from draftmesh.services.gateway.prompt.template import ChatTemplate
from draftmesh.services.worker.models.families import read_config
from draftmesh.services.worker.weights.base import Weight
from draftmesh.shared.model_files import open_model
from tests.harness.gguf import write_gguf
from tests.harness.models import load, prefilled_logits, random_tokens
from tests.harness.ollama_store import store_model

CONVERTED = Path(__file__).parents[2] / "services" / "worker" / "converted"
TOKENS = random_tokens(random.Random(0), 60)


def rewritten(family, path, changes=None, renamed=None):
    """The converted file of `family`, with `renamed` parts of its keys and tensor names, and with `changes`."""

    def rename(name):
        for old, new in (renamed or {}).items():
            name = name.replace(old, new)
        return name

    reader = gguf.GGUFReader(CONVERTED / f"{family}.gguf")
    metadata = {rename(key): field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    tensors = {rename(t.name): Weight(t.tensor_type.name, tuple(t.shape[::-1]), t.data) for t in reader.tensors}
    if renamed is not None:
        tensors |= dict.fromkeys(["v.blk.0.attn_q.weight", "mm.0.weight"], Weight.of(np.ones(4, np.float32)))
    return write_gguf(path, metadata | (changes or {}), tensors)


@pytest.mark.parametrize(
    ("family", "renamed", "changes"),
    [
        (
            "gemma3_text",
            {"rope.freq_base_swa": "rope.local.freq_base", "rope.freq_base": "rope.global.freq_base"},
            {"gemma3.attention.layer_norm_rms_epsilon": None, "gemma3.final_logit_softcapping": 2.0},
        ),
        ("gemma3_text", {}, {"gemma3.rope.freq_base": None, "gemma3.vision.block_count": 27}),
        ("gemma4_text-moe", {"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"}, {"gemma4.audio.block_count": 1}),
        (
            "gpt_oss",
            {"gpt-oss.": "gptoss.", "attn_output": "attn_out", "sinks.weight": "sinks", "post_attention_": "ffn_"},
            {"general.architecture": "gptoss", "gptoss.rope.scaling.type": None},
        ),
        (
            "ministral3",
            {
                "yarn_beta": "beta",
                "yarn_log_multiplier": "mscale_all_dim",
                "attention.temperature_scale": "rope.scaling_beta",
            },
            {"mistral3.rope.scaling.mscale": 1.0, "mistral3.image_token_index": 10, "mistral3.spatial_merge_size": 2},
        ),
        (
            "qwen3_5_moe_text",
            {"ssm_dt.bias": "ssm_dt"},
            {
                "qwen35moe.attention.head_count_kv": [0, 2, 0],
                "qwen35moe.feed_forward_length": 0,
                "qwen35moe.ssm.v_head_reordered": True,
                "qwen35moe.rope.mrope_interleaved": True,
                "qwen35moe.norm_top_k_prob": True,
            },
        ),
    ],
)
def test_ollamas_file_gives_the_same_logits(family, renamed, changes, tmp_path):
    ours, theirs = load(CONVERTED / f"{family}.gguf"), load(rewritten(family, tmp_path / "m.gguf", changes, renamed))
    assert np.array_equal(prefilled_logits(ours, TOKENS), prefilled_logits(theirs, TOKENS))


@pytest.mark.parametrize(("layers", "context", "factor"), [(26, 32768, 1), (34, 8192, 8), (6, 131072, 8)])
def test_gemma3_gets_the_values_that_ollamas_engine_supplied(layers, context, factor, tmp_path):
    changes = dict.fromkeys(["gemma3.rope.freq_base", "gemma3.rope.scaling.type", "gemma3.rope.scaling.factor"]) | {
        "gemma3.rope.global.freq_base": 5e5,
        "gemma3.rope.freq_base_swa": None,
        "gemma3.rope.local.freq_base": 2e4,
        "gemma3.block_count": layers,
        "gemma3.context_length": context,
        "gemma3.final_logit_softcapping": 30.0,
    }
    config = read_config(open_model(str(rewritten("gemma3_text", tmp_path / "m.gguf", changes))).config)
    assert (config.rope.rope_theta, config.rope.factor, config.local_rope.rope_theta) == (5e5, factor, 2e4)
    assert config.final_logit_softcapping is None


def test_gemma3_chats_as_in_ollama_though_its_file_has_no_jinja_template(tmp_path):
    changes = {"gemma3.rope.freq_base": None, "tokenizer.ggml.model": "llama"}
    changes["tokenizer.ggml.tokens"] = ["<unk>", "<bos>", "<eos>"]
    go = "{{ range .Messages }}<start_of_turn>user\n{{ .Content }}<end_of_turn>\n{{ end }}<start_of_turn>model\n"
    blob = rewritten("gemma3_text", tmp_path / "m.gguf", changes)
    files = open_model(str(store_model(tmp_path, "host/library/gemma3/latest", blob, template=go)))
    chat = [{"role": role, "content": role[0]} for role in ("system", "user", "assistant", "user")]
    assert ChatTemplate(files).render(chat, []) == (
        "<bos><start_of_turn>user\ns<end_of_turn>\n<start_of_turn>user\nu<end_of_turn>\n"
        "<start_of_turn>model\na<end_of_turn>\n<start_of_turn>user\nu<end_of_turn>\n<start_of_turn>model\n"
    )


def test_smollm3_rotates_the_layers_that_the_file_names(tmp_path):
    path = rewritten("smollm3", tmp_path / "m.gguf", {"smollm3.attention.rope_pattern": [False, True, True, True]})
    assert [bool(spec.rope) for spec in read_config(open_model(str(path)).config).mixers()] == [False, True, True, True]

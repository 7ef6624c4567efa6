"""What the files of embedding and reranking models say, and which of them are refused."""

import json

import numpy as np
import pytest

from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.weights.base import Weight
from draftmesh.shared.model_files import open_model
from draftmesh.shared.model_files.encoders import encoder_config
from draftmesh.shared.model_task import ClassifierHead, LogitHead
from tests.harness.gguf import write_gguf

SIZES = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
BERT = SIZES | {"model_type": "bert", "max_position_embeddings": 512}
QWEN3 = BERT | {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}
CLASSIFIER = BERT | {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "LABEL_0"}}
NOMIC = {"model_type": "nomic_bert", "vocab_size": 99, "n_embd": 32, "n_inner": 64, "n_layer": 1, "n_head": 2}
DENSE = {"in_features": 32, "out_features": 8}
ST_CONFIG, TRANSFORMER = "config_sentence_transformers", "sentence_bert_config"


def folder(path, config=BERT, modules=None, **files):
    """`modules` maps the kinds after the Transformer to their settings."""
    files["config"] = config
    if modules is not None:
        paths = {"Transformer": ""} | {kind: f"{place}_{kind}" for place, kind in enumerate(modules, 1)}
        files["modules"] = [{"path": at, "type": f"sentence_transformers.models.{kind}"} for kind, at in paths.items()]
        files |= {f"{paths[kind]}/config": settings for kind, settings in modules.items()}
    for name, content in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / f"{name}.json").write_text(json.dumps(content), encoding="utf-8-sig")
    return open_model(str(path))


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, {"pooling": "mean", "normalize": False, "max_length": 512, "dimensions": 32}),
        (
            {"modules": {"Pooling": {"pooling_mode_cls_token": True}, "Normalize": {}}},
            {"pooling": "cls", "normalize": True},
        ),
        ({"modules": {"Pooling": {"pooling_mode": ["lasttoken"]}}}, {"pooling": "last", "normalize": False}),
        ({"modules": {"Pooling": {"pooling_mode_cls_token": False}}}, {"pooling": "mean"}),
        ({"modules": {"Pooling": {}, "Dense": DENSE}}, {"width": 8}),
        ({"modules": {"Pooling": {}}, ST_CONFIG: {"truncate_dim": 16}}, {"width": 32, "dimensions": 16}),
        (
            {"modules": {"Pooling": {}}, TRANSFORMER: {"max_seq_length": 9, "do_lower_case": True}},
            {"max_length": 9, "lower_case": True},
        ),
        ({"modules": {"Pooling": {}}, "sentence_roberta_config": {"max_seq_length": 9999}}, {"max_length": 512}),
        ({"tokenizer_config": {"model_max_length": 128}}, {"max_length": 128}),
        (
            {"tokenizer_config": {"model_max_length": 1e30}, "config": BERT | {"model_type": "xlm-roberta"}},
            {"max_length": 510},
        ),
        ({"config": NOMIC | {"n_positions": 8192, "auto_map": {"AutoModel": "x"}}}, {"max_length": 2048, "width": 32}),
        ({"config": NOMIC | {"max_position_embeddings": 8192, "max_trained_positions": 2048}}, {"max_length": 2048}),
        ({"config": QWEN3, "modules": {"Pooling": {"pooling_mode_lasttoken": True}}}, {"pooling": "last"}),
    ],
)
def test_a_folder_says_how_to_embed(tmp_path, files, expected):
    model = folder(tmp_path, **files)
    assert model.task == "embed"
    assert {name: getattr(model.encoder, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("files", "head", "activation"),
    [
        ({"config": CLASSIFIER}, ClassifierHead(has_pooler=True), "sigmoid"),
        (
            {"config": CLASSIFIER | {"sentence_transformers": {"activation_fn": "torch.nn.modules.linear.Identity"}}},
            ClassifierHead(has_pooler=True),
            "identity",
        ),
        (
            {
                "config": QWEN3,
                "modules": {"LogitScore": {"true_token_id": 7}},
                ST_CONFIG: {"activation_fn": "torch.nn.Identity"},
            },
            LogitHead(true_token_id=7, false_token_id=None),
            "identity",
        ),
        (
            {"config": CLASSIFIER | {"model_type": "qwen3", "architectures": ["Qwen3ForSequenceClassification"]}},
            ClassifierHead(has_pooler=False),
            "sigmoid",
        ),
    ],
)
def test_a_folder_says_how_to_rerank(tmp_path, files, head, activation):
    model = folder(tmp_path, **files)
    assert (model.task, model.encoder.head, model.encoder.score_activation) == ("rerank", head, activation)
    assert (model.encoder.pair_template is None) == (files["config"]["model_type"] == "bert")


@pytest.mark.parametrize(
    ("path", "readme", "task"),
    [
        ("Qwen3-Reranker-0.6B", "", "rerank"),
        ("models--Qwen--Qwen3-Reranker-4B/snapshots/abc", "", "rerank"),
        ("copy", "---\r\nlicense: mit\r\n---\r\n# Qwen3-Reranker-8B\r\n", "rerank"),
        ("qwen3_embedding", "", "embed"),
        ("Qwen3-Reranker-trials/chat", "# Qwen3-4B\nUse it with Qwen3-Reranker.", "generate"),
    ],
)
def test_qwen3_without_modules_is_known_by_its_name(tmp_path, path, readme, task):
    model = folder(tmp_path / path, QWEN3)
    (model.path / "README.md").write_text(readme)
    assert model.task == task


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"modules": {"Pooling": {"pooling_mode_max_tokens": True}}}, "uses max pooling"),
        ({"modules": {"Pooling": {"pooling_mode": ["cls", "mean"]}}}, "uses cls and mean pooling"),
        ({"modules": {"Pooling": {}, "LayerNorm": {}}}, "the module LayerNorm"),
        ({"modules": {"Pooling": {}, "Normalize": {}, "Dense": DENSE}}, "the module Normalize in that place"),
        ({"modules": {"SpladePooling": {}}}, "the module SpladePooling"),
        ({"modules": {}}, "lists no Pooling"),
        ({"modules": {"Pooling": {}, "Dense": DENSE | {"activation_function": "torch.nn.ReLU"}}}, "torch.nn.ReLU"),
        ({"modules": {"Pooling": {}, "Dense": DENSE | {"use_residual": True}}}, "use_residual"),
        ({"modules": {"Pooling": {}, "Dense": DENSE | {"in_features": 5}}}, "vectors of 5 values, but is given 32"),
        ({"modules": {"Pooling": {}}, ST_CONFIG: {"default_prompt_name": "q"}}, "default prompt 'q'"),
        ({"modules": {"Pooling": {}}, ST_CONFIG: {"model_type": "SparseEncoder"}}, "SparseEncoder"),
        ({"modules": {"Pooling": {}}, TRANSFORMER: {"query_length": 32}}, "query_length"),
        ({"modules": {"Pooling": {}}, "config": BERT | {"model_type": "mpnet"}}, "the model_type 'mpnet'"),
        ({"modules": {"Pooling": {}}, "config": QWEN3 | {"auto_map": {"AutoModel": "x"}}}, "code of its own"),
        ({"config": BERT | {"position_embedding_type": "alibi"}}, "'alibi'"),
        ({"config": BERT | {"hidden_act": "relu"}}, "'relu'"),
        ({"config": NOMIC | {"moe_every_n_layers": 2}}, "moe_every_n_layers=2"),
        ({"config": CLASSIFIER | {"id2label": dict.fromkeys("012", "x")}}, "3 labels"),
        ({"config": CLASSIFIER | {"sbert_ce_default_activation_function": "my.Sigmoid"}}, "my.Sigmoid"),
    ],
)
def test_what_would_change_a_folders_results_is_refused_by_name(tmp_path, files, cause):
    model = folder(tmp_path, **files)
    assert model.task != "generate"
    with pytest.raises(DraftmeshError, match=cause):
        _ = model.encoder


def test_a_missing_pooling_file_is_not_taken_for_the_default(tmp_path):
    model = folder(tmp_path, modules={"Pooling": {}})
    (tmp_path / "1_Pooling/config.json").unlink()
    with pytest.raises(DraftmeshError, match=r"Cannot read .*1_Pooling"):
        _ = model.encoder


def test_the_identity_covers_pooling_but_no_path(tmp_path):
    first, copy, other = (
        json.dumps(
            folder(tmp_path / name, modules={"Pooling": {"pooling_mode": mode}, "Dense": DENSE}).encoder.identity()
        )
        for name, mode in (("first", "mean"), ("copy", "mean"), ("other", "cls"))
    )
    assert first == copy != other


def test_nomics_own_keys_mean_what_transformers_keys_do(tmp_path):
    own = NOMIC | {"rotary_emb_base": 500, "max_trained_positions": 99, "layer_norm_epsilon": 1e-3}
    standard = SIZES | {"model_type": "nomic_bert", "max_position_embeddings": 99, "layer_norm_eps": 1e-3}
    assert encoder_config(own, tmp_path) == encoder_config(
        standard | {"rope_parameters": {"rope_theta": 500}}, tmp_path
    )


WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[unused0]", "▁the", "▁cafe", "s", "▁["]


def gguf(path, architecture="bert", tensors=(), tokens=WORDS, name=None, **keys):
    keys = {
        "block_count": 1,
        "context_length": 512,
        "embedding_length": 32,
        "feed_forward_length": 64,
        "attention.head_count": 2,
        "attention.layer_norm_epsilon": 1e-12,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "pooling_type": 1,
    } | keys
    metadata = {f"{architecture}.{key}": value for key, value in keys.items()} | {
        "general.architecture": architecture,
        "general.name": name,
        "tokenizer.ggml.model": "bert",
        "tokenizer.ggml.tokens": tokens,
    }
    shapes = {"token_embd.weight": (len(tokens), 32)} | dict(tensors)
    weights = {name: Weight.of(np.zeros(shape, np.float32)) for name, shape in shapes.items()}
    return open_model(str(write_gguf(path / "model.gguf", metadata, weights)))


def test_a_gguf_normalizes_unless_it_says_otherwise(tmp_path):
    spec = gguf(tmp_path, pooling_type=2).encoder
    assert (spec.pooling, spec.normalize, spec.max_length) == ("cls", True, 512)
    assert not gguf(tmp_path, normalize_embeddings=False).encoder.normalize


def test_labels_without_a_classifier_do_not_make_a_reranker(tmp_path):
    assert gguf(tmp_path, **{"classifier.output_labels": ["LABEL_0"]}).task == "embed"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"pooling_type": None}, "does not say how to pool"),
        ({"pooling_type": 4}, "without its classifier"),
        ({"tensors": {"cls.output.weight": (32,)}}, "dropped its pooler"),
        ({"tensors": {"cls.weight": (32, 32), "cls.output.weight": (3, 32)}}, "3 labels"),
        ({"tensors": {"dense_2.weight": (8, 32)}}, "a Dense module"),
        ({"attention.causal": True}, "causal attention"),
        ({"moe_every_n_layers": 2}, "moe_every_n_layers"),
        ({"architecture": "llama"}, "the model_type 'llama'"),
        ({"architecture": "qwen3", "attention.causal": False}, "bidirectional attention"),
        ({"architecture": "qwen3", "name": "Qwen3 Embedding 0.6B", "pooling_type": None}, "does not say how to pool"),
        ({"architecture": "qwen3", "name": "Qwen3 Embedding 0.6B", "pooling_type": 3}, "add_eos_token"),
    ],
)
def test_what_would_change_a_ggufs_results_is_refused_by_name(tmp_path, changes, cause):
    model = gguf(tmp_path, **changes)
    assert model.task != "generate"
    with pytest.raises(DraftmeshError, match=cause):
        _ = model.encoder


def test_an_older_wordpiece_gguf_shows_its_case_by_its_vocabulary(tmp_path):
    uncased = gguf(tmp_path).tokenizer(control_tokens=True)
    assert uncased.encode("The Cafés [SEP] [").ids == [2, 5, 6, 7, 3, 8, 3]
    assert uncased.id_to_token(4) == "[unused0]"
    cased = gguf(tmp_path, tokens=[*WORDS, "▁The"]).tokenizer(control_tokens=True)
    assert cased.encode("The the Cafés").ids == [2, 9, 5, 1, 3]


def test_a_sentencepiece_vocabulary_that_was_converted_as_wordpiece_is_refused(tmp_path):
    with pytest.raises(DraftmeshError, match="took for WordPiece"):
        gguf(tmp_path, tokens=[*WORDS, "▁▁de", "▁▁la"]).tokenizer(control_tokens=True)

"""Tiny random embedding and reranking models, saved by transformers, and running them on the worker's scheduler."""

import json
import random
from dataclasses import dataclass, field

import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from draftmesh.services.worker.embedding.job import Job
from draftmesh.services.worker.embedding.loading import load_embedding_model
from draftmesh.services.worker.embedding.scheduler import Scheduler
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.shared.model_files import open_model
from draftmesh.shared.wire import EmbedRequest

LENGTH, VOCABULARY, YES, NO = 300, 101, 5, 6
_SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": LENGTH,
}
_ROBERTA = {"max_position_embeddings": LENGTH + 2, "type_vocab_size": 1, "layer_norm_eps": 1e-5}
_QWEN3 = {"num_key_value_heads": 1, "head_dim": 32}


@dataclass(frozen=True)
class Tiny:
    architecture: str
    config: dict = field(default_factory=dict)
    pooling: str | None = None
    """The mode of its Pooling module. A reranker has none."""
    dense: tuple = ()
    """The width, the activation and whether there is a bias, for each Dense module."""

    @property
    def has_segments(self):
        return self.architecture == "BertForSequenceClassification"


TINY = {
    "bert": Tiny("BertModel", pooling="mean"),
    "bert-odd": Tiny(
        "BertForMaskedLM",
        {"hidden_size": 48, "num_attention_heads": 3, "intermediate_size": 50, "hidden_act": "gelu_new"},
        pooling="cls",
        dense=((40, "Tanh", True), (7, "Identity", False)),
    ),
    "bert-reranker": Tiny("BertForSequenceClassification", {"num_labels": 1}),
    "xlm-roberta": Tiny("XLMRobertaModel", _ROBERTA, pooling="cls"),
    "xlm-roberta-last": Tiny("XLMRobertaModel", _ROBERTA | {"num_attention_heads": 1}, pooling="lasttoken"),
    "xlm-roberta-reranker": Tiny("XLMRobertaForSequenceClassification", _ROBERTA | {"num_labels": 1}),
    "nomic-bert": Tiny("NomicBertModel", pooling="mean"),
    "qwen3-embedding": Tiny("Qwen3Model", _QWEN3, pooling="lasttoken"),
    "qwen3-reranker": Tiny("Qwen3ForCausalLM", _QWEN3 | {"tie_word_embeddings": True}),
    "qwen3-reranker-untied": Tiny("Qwen3ForCausalLM", _QWEN3),
    "qwen3-classifier": Tiny("Qwen3ForSequenceClassification", _QWEN3 | {"num_labels": 1}),
}


def save_tiny(name, parent):
    """Saves a model in the folder `parent / name`, and returns it as transformers' module."""
    import torch
    import transformers

    tiny, folder = TINY[name], parent / name
    kind = getattr(transformers, tiny.architecture)
    torch.manual_seed(0)
    model = kind(kind.config_class(**_SHAPE | tiny.config)).eval()
    for parameter_name, parameter in model.named_parameters():
        is_scale = "norm" in parameter_name.lower() and parameter_name.endswith("weight")
        # The values fit bfloat16, so a GGUF of that type holds the same model.
        parameter.data = (is_scale + 0.15 * torch.randn_like(parameter)).bfloat16().float()
    model.save_pretrained(folder)
    _save_tokenizer(folder)
    if tiny.pooling:
        _save_modules(folder, tiny, model.config.hidden_size)
    return model


def _save_tokenizer(folder):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "yes", "no"]
    words += [f"w{index}" for index in range(len(words), VOCABULARY)]
    tokenizer = Tokenizer(models.WordPiece({word: index for index, word in enumerate(words)}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))


def _save_modules(folder, tiny, width):
    configs = {"1_Pooling": {"word_embedding_dimension": width, "pooling_mode": tiny.pooling}}
    generator = np.random.default_rng(0)
    for index, (outputs, activation, has_bias) in enumerate(tiny.dense, 2):
        sizes = {"in_features": width, "out_features": outputs}
        configs[f"{index}_Dense"] = sizes | {"bias": has_bias, "activation_function": f"torch.nn.{activation}"}
        shapes = {"linear.weight": (outputs, width)} | ({"linear.bias": outputs} if has_bias else {})
        (folder / f"{index}_Dense").mkdir()
        tensors = {name: 0.2 * generator.standard_normal(shape, np.float32) for name, shape in shapes.items()}
        save_file(tensors, folder / f"{index}_Dense/model.safetensors")
        width = outputs
    modules = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for path, config in configs.items():
        (folder / path).mkdir(exist_ok=True)
        (folder / path / "config.json").write_text(json.dumps(config))
        modules.append({"path": path, "type": f"sentence_transformers.models.{path[2:]}"})
    (folder / "modules.json").write_text(json.dumps(modules))


def random_request(name, lengths, seed=0, lowest_id=0):
    rng = random.Random(seed)
    inputs = [[rng.randrange(lowest_id, VOCABULARY) for _ in range(length)] for length in lengths]
    segments = [rng.randint(0, length) for length in lengths] if TINY[name].has_segments else []
    return EmbedRequest(inputs=inputs, second_segments=segments)


def transformers_results(name, model, folder, request):
    """Runs each input alone, and pools it in the plainest way."""
    import torch

    tiny, results = TINY[name], []
    for index, tokens in enumerate(request.inputs):
        arguments = {"input_ids": torch.tensor([tokens])}
        if request.second_segments:
            arguments["token_type_ids"] = (torch.arange(len(tokens))[None] >= request.second_segments[index]).long()
        with torch.inference_mode():
            output = (model.base_model if tiny.pooling else model)(**arguments)[0][0].numpy()
        if tiny.pooling:
            output = {"mean": output.mean(axis=0), "cls": output[0], "lasttoken": output[-1]}[tiny.pooling]
        elif tiny.architecture.endswith("ForCausalLM"):
            output = output[-1, [YES]] - output[-1, [NO]]
        for place, (_, activation, _) in enumerate(tiny.dense, 2):
            tensors = load_file(folder / f"{place}_Dense/model.safetensors")
            output = tensors["linear.weight"] @ output + tensors.get("linear.bias", 0)
            output = np.tanh(output) if activation == "Tanh" else output
        results.append(output)
    return np.stack(results)


def load_runner(path, **settings):
    return load_embedding_model(open_model(str(path), weights=True), EngineSettings(**{"threads": 1} | settings))


def results_of(runner, *requests):
    """Computes requests that arrive together, and returns the results of each."""

    def on_end(job, failure):
        if failure:
            raise failure

    scheduler, jobs = Scheduler(runner, on_end), [Job(request, runner.width) for request in requests]
    for job in jobs:
        scheduler.add(job)
    while not scheduler.idle:
        scheduler.step()
    return [job.results for job in jobs]

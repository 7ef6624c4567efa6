"""What a folder says of an embedding or reranking model, read as sentence-transformers reads it."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, NoReturn

import msgspec

from draftmesh.errors import DraftmeshError
from draftmesh.shared.model_files.base import ModelFiles
from draftmesh.shared.model_files.encoders import (
    DECODER_TYPE,
    QWEN3_PAIR_PROMPT,
    pair_template,
    sizes,
    task_by_name,
    yes_or_no,
)
from draftmesh.shared.model_files.families import CONFIGS, ENCODER_CONFIGS
from draftmesh.shared.model_files.json_files import read_json
from draftmesh.shared.model_task import ClassifierHead, DenseSpec, EncoderSpec, LogitHead, Pooling, Task
from draftmesh.shared.settings import Positive

SMALL_FILES = ["modules.json", "sentence_*_config.json", "config_sentence_transformers.json", "[0-9]*_*/config.json"]
"""Patterns of the files that are read here, beside config.json and tokenizer_config.json."""
DENSE_WEIGHTS = "[0-9]*_Dense/model.safetensors"

_POOLINGS: dict[str, Pooling] = {"mean": "mean", "cls": "cls", "lasttoken": "last"}
_OLDER_POOLING_NAMES = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}
_TokenId = Annotated[int, msgspec.Meta(ge=0)]


class _Module(msgspec.Struct):
    """An entry of modules.json."""

    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """The name of a class of sentence-transformers, or the whole name of any other."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


class _ModelSettings(msgspec.Struct):
    """config_sentence_transformers.json"""

    model_type: str = "SentenceTransformer"
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    truncate_dim: Positive | None = None
    activation_fn: str | None = None


class _TransformerSettings(msgspec.Struct):
    """sentence_bert_config.json"""

    max_seq_length: Positive | None = None
    do_lower_case: bool = False
    modality_config: dict[str, Any] = {}


class _Dense(msgspec.Struct):
    in_features: Positive
    out_features: Positive
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None


class _LogitScore(msgspec.Struct):
    true_token_id: _TokenId
    false_token_id: _TokenId | None = None


def folder_task(files: ModelFiles) -> Task:
    try:
        config = files.config
    except DraftmeshError:  # Some services need only a tokenizer.
        return "generate"
    if _is_classifier(config):
        return "rerank"
    if (files.path / "modules.json").exists():
        with suppress(DraftmeshError):  # `folder_encoder` reports a damaged file.
            if _model_settings(files).model_type == "CrossEncoder" or "LogitScore" in _kinds(_modules(files)):
                return "rerank"
        return "embed"
    if str(config.get("model_type")) in ENCODER_CONFIGS:
        return "embed"
    if config.get("model_type") != DECODER_TYPE:
        return "generate"
    if _has_pair_template(files):
        return "rerank"
    folder = files.path.absolute()
    repository = folder.parent.parent if folder.parent.name == "snapshots" else folder
    return task_by_name(repository.name, _readme_title(folder))


def folder_encoder(files: ModelFiles, tokenizer_max_length: object) -> EncoderSpec:
    """`tokenizer_max_length` is the `model_max_length` of tokenizer_config.json."""
    width, positions = sizes(files)
    # Nomic's models name code of their own, which transformers has since taken in.
    if files.config.get("model_type") != "nomic_bert" and "AutoModel" in str(files.config.get("auto_map")):
        _refuse(files.path / "config.json", "code of its own (auto_map)")
    settings, transformer, modules = _model_settings(files), _transformer_settings(files), _modules(files)
    if modules and (modules[0].kind != "Transformer" or modules[0].path not in ("", ".")):
        _refuse(files.path / "modules.json", f"{modules[0].kind} in the folder {modules[0].path!r} as its first module")
    if settings.model_type not in ("SentenceTransformer", "CrossEncoder"):
        _refuse(files.path / "config_sentence_transformers.json", f"the model_type {settings.model_type}")
    prompts = {name: text or "" for name, text in (settings.prompts or {}).items()}
    if settings.default_prompt_name not in (None, *prompts):
        raise DraftmeshError(f"{files.path} names the default prompt {settings.default_prompt_name!r}, but lacks it.")
    stated = transformer.max_seq_length or tokenizer_max_length
    spec = EncoderSpec(
        pooling="last" if files.config["model_type"] in CONFIGS else "cls",
        max_length=int(min(stated, positions)) if isinstance(stated, int | float) and stated >= 1 else positions,
        width=width,
        lower_case=transformer.do_lower_case,
        prompts=prompts,
        default_prompt_name=settings.default_prompt_name,
    )
    if files.task == "rerank":
        return _reranker(files, spec, modules[1:], settings)
    if "message" in transformer.modality_config:
        _refuse(files.path / "sentence_bert_config.json", "a chat template around its inputs (modality_config)")
    spec = replace(spec, default_dimensions=settings.truncate_dim)
    if modules:
        return _embedder(files, spec, modules[1:])
    return replace(spec, normalize=True) if spec.pooling == "last" else replace(spec, pooling="mean")


def _embedder(files: ModelFiles, spec: EncoderSpec, modules: list[_Module]) -> EncoderSpec:
    """Reads a Pooling module, any number of Dense modules, and perhaps Normalize, in this order."""
    modules = [module for module in modules if module.kind != "Dropout"]
    if normalize := _kinds(modules)[-1:] == ["Normalize"]:
        modules.pop()
    for place, module in enumerate(modules):
        if module.kind != ("Dense" if place else "Pooling"):
            _refuse(files.path / "modules.json", f"the module {module.kind}" + (" in that place" if place else ""))
    if not modules:
        raise DraftmeshError(f"{files.path / 'modules.json'} lists no Pooling module.")
    path = _module_folder(files, modules[0]) / "config.json"
    pooling = read_json(path, dict[str, Any])
    spec = replace(
        spec, pooling=_pooling(path, pooling), normalize=normalize, pools_prompt=pooling.get("include_prompt", True)
    )
    for module in modules[1:]:
        dense = _dense(_module_folder(files, module), spec.width)
        spec = replace(spec, dense=(*spec.dense, dense), width=dense.out_features)
    return spec


def _pooling(path: Path, settings: dict[str, Any]) -> Pooling:
    switches = [key.removeprefix("pooling_mode_") for key, on in settings.items() if on and "pooling_mode_" in key]
    modes = settings.get("pooling_mode") or [_OLDER_POOLING_NAMES.get(name, name) for name in switches] or "mean"
    mode = " and ".join(map(str, modes)) if isinstance(modes, list) else str(modes)
    if mode not in _POOLINGS:
        _refuse(path, f"{mode} pooling")
    return _POOLINGS[mode]


def _dense(folder: Path, width: int) -> DenseSpec:
    path, weights = folder / "config.json", folder / "model.safetensors"
    dense = read_json(path, _Dense)
    if dense.in_features != width:
        raise DraftmeshError(f"{path} takes vectors of {dense.in_features} values, but is given {width}.")
    if dense.use_residual:
        _refuse(path, "a residual connection (use_residual)")
    if (activation := _torch_class(dense.activation_function)) not in ("Tanh", "Identity"):
        _refuse(path, f"the activation {dense.activation_function}")
    if not weights.exists() and (folder / "pytorch_model.bin").exists():
        raise DraftmeshError(f"{folder} has its weights only in a pickle, pytorch_model.bin; save them as safetensors.")
    return DenseSpec(
        path=weights,
        in_features=width,
        out_features=dense.out_features,
        has_bias=dense.bias,
        activation="tanh" if activation == "Tanh" else "identity",
    )


def _reranker(files: ModelFiles, spec: EncoderSpec, modules: list[_Module], settings: _ModelSettings) -> EncoderSpec:
    config, is_decoder = files.config, spec.pooling == "last"
    head: ClassifierHead | LogitHead
    if is_decoder and _kinds(modules) == ["LogitScore"]:
        score = read_json(_module_folder(files, modules[0]) / "config.json", _LogitScore)
        head = LogitHead(true_token_id=score.true_token_id, false_token_id=score.false_token_id)
    elif modules:
        _refuse(files.path / "modules.json", f"the module {modules[0].kind} in a reranker")
    elif _is_classifier(config) or not is_decoder:
        names = config.get("id2label")
        if (labels := len(names) if isinstance(names, dict) else config.get("num_labels", 2)) != 1:
            raise DraftmeshError(f"{files.path} is a classifier with {labels} labels, and a reranker has one.")
        head = ClassifierHead(has_pooler=not is_decoder)
    else:
        head = yes_or_no(files)
    nested = config.get("sentence_transformers")
    activation = str(
        settings.activation_fn
        or (isinstance(nested, dict) and nested.get("activation_fn"))
        or config.get("sbert_ce_default_activation_function")
        or "torch.nn.Sigmoid"
    )
    if _torch_class(activation) not in ("Sigmoid", "Identity"):
        _refuse(files.path, f"the activation {activation} for its scores")
    spec = replace(
        spec, width=1, head=head, score_activation="sigmoid" if _torch_class(activation) == "Sigmoid" else "identity"
    )
    if not is_decoder:
        return spec
    if files.given_chat_template or _has_pair_template(files):
        return replace(spec, pair_template=files.chat_template())
    return replace(spec, pair_template=pair_template(QWEN3_PAIR_PROMPT))


def _has_pair_template(files: ModelFiles) -> bool:
    """Whether the chat template is written for messages with the roles "query" and "document"."""
    try:
        source = (files.chat_template() or "").replace("'", '"')
    except DraftmeshError:
        return False
    return '"query"' in source and '"document"' in source and "tools" not in source


def _is_classifier(config: dict[str, Any]) -> bool:
    return "ForSequenceClassification" in str(config.get("architectures"))


def _readme_title(folder: Path) -> str:
    with suppress(OSError), (folder / "README.md").open(encoding="utf-8-sig", errors="replace") as readme:
        return next((line for line in readme.readlines(1 << 16) if line.startswith("# ")), "")
    return ""


def _model_settings(files: ModelFiles) -> _ModelSettings:
    """sentence-transformers reads its own files only if there is a modules.json."""
    path = files.path / "config_sentence_transformers.json"
    return read_json(path, _ModelSettings) if path.exists() and _modules(files) else _ModelSettings()


def _transformer_settings(files: ModelFiles) -> _TransformerSettings:
    # Early releases named this file after the architecture.
    paths = sorted(files.path.glob("sentence_*_config.json"), key=lambda path: "_bert_" not in path.name)
    if not (paths and _modules(files)):
        return _TransformerSettings()
    given = read_json(paths[0], dict[str, Any])
    for key in ("processing_kwargs", "query_length", "document_length", "query_expansion", "tokenizer_name_or_path"):
        if given.get(key):
            _refuse(paths[0], key)
    for key in ("tokenizer_args", "processor_kwargs", "config_args", "config_kwargs"):
        if isinstance(given.get(key), dict) and given[key].keys() - {"trust_remote_code", "padding_side"}:
            _refuse(paths[0], key)
    return read_json(paths[0], _TransformerSettings)


def _modules(files: ModelFiles) -> list[_Module]:
    path = files.path / "modules.json"
    return read_json(path, list[_Module]) if path.exists() else []


def _kinds(modules: list[_Module]) -> list[str]:
    return [module.kind for module in modules]


def _module_folder(files: ModelFiles, module: _Module) -> Path:
    if (relative := PurePosixPath(module.path)).is_absolute() or ".." in relative.parts:
        raise DraftmeshError(f"{files.path / 'modules.json'} names a folder outside the model: {module.path!r}.")
    return files.path / relative


def _torch_class(name: str) -> str:
    return name.rpartition(".")[2] if name.startswith("torch.") else name


def _refuse(path: Path, feature: str) -> NoReturn:
    raise DraftmeshError(f"{path} uses {feature}, which would change the model's results and is not supported.")

"""The model families of the fast path. Each module here declares a `FAMILY`, and is found without being listed.

Families live in `shared` because every service that opens a GGUF needs their quirks, not only the worker.
"""

from importlib import import_module
from pkgutil import iter_modules

from draftmesh.shared.model_files.architecture.family import Family

_FAMILIES: list[Family] = [import_module(f"{__name__}.{module.name}").FAMILY for module in iter_modules(__path__)]

CONFIGS = {model_type: config for family in _FAMILIES for model_type, config in family.configs.items()}
ENCODER_CONFIGS = {model_type: config for family in _FAMILIES for model_type, config in family.encoders.items()}
TEXT_MODELS = {outer: inner for family in _FAMILIES for outer, inner in family.multimodal.items()}
GGUF_ARCHITECTURES = {name: architecture for family in _FAMILIES for name, architecture in family.gguf.items()}

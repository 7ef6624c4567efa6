"""The CUDA kernels run only what they list."""

from dataclasses import dataclass

import pytest

from benchmarks.gpu_shapes import TOY
from draftmesh.services.worker.models.errors import UnsupportedModelError
from draftmesh.services.worker.models.families import read_config
from draftmesh.services.worker.runners.cuda.support import require_supported
from draftmesh.shared.model_files.architecture.specs import AttentionSpec


@dataclass(frozen=True, kw_only=True)
class FutureAttentionSpec(AttentionSpec):
    alibi_slope: float = 0.0


def test_a_new_field_of_a_spec_is_refused_once_a_model_sets_it(monkeypatch):
    config = read_config(TOY)
    plain = vars(config.mixer(0))
    monkeypatch.setattr(type(config), "mixer", lambda *_: FutureAttentionSpec(**plain))
    require_supported(config)
    monkeypatch.setattr(type(config), "mixer", lambda *_: FutureAttentionSpec(**plain, alibi_slope=0.5))
    with pytest.raises(UnsupportedModelError, match=r"alibi_slope=0\.5"):
        require_supported(config)


@pytest.mark.parametrize("model_type", ["llama", "mistral", "ministral3", "phi3", "qwen2", "qwen3", "smollm3"])
def test_the_dense_families_are_supported(model_type):
    require_supported(read_config(TOY | {"model_type": model_type}))


@pytest.mark.parametrize(
    ("fields", "feature"),
    [
        ({"model_type": "qwen3_moe"}, "Experts layers"),
        ({"model_type": "qwen3_5_text"}, "GatedDelta layers"),
        ({"model_type": "gemma3_text"}, "Sandwich layers"),
        ({"model_type": "gpt_oss"}, "has_sinks"),
        ({"model_type": "granite", "residual_multiplier": 0.5}, "residual=0.5"),
        ({"model_type": "phi3", "rope_parameters": {"rope_type": "longrope"}}, "longrope"),
    ],
)
def test_a_missing_feature_is_named(fields, feature):
    with pytest.raises(UnsupportedModelError, match=feature):
        require_supported(read_config(TOY | fields))

"""The hidden states that a runner gives to proposers."""

import random

import numpy as np
import pytest
import torch
import transformers

from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.models.decoder import LAST_LAYER
from draftmesh.services.worker.runners.batch import Batch
from tests.harness.families import family_model
from tests.harness.models import load, random_tokens


@pytest.mark.parametrize("layers", [(0, 1, LAST_LAYER), (1,)])
@pytest.mark.parametrize(
    ("family", "implementation"),
    [("granite", "fast"), ("qwen3_5_text", "fast"), ("gemma4_text-small", "fast"), ("granite", "generic")],
)
def test_hidden_states_are_those_of_transformers_and_change_no_logit(tiny_model, family, implementation, layers):
    folder, tokens, batch = family_model(tiny_model, family), random_tokens(random.Random(0), 30), Batch(2)
    network = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.inference_mode():
        expected = network(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    layers = [len(expected) - 2 if layer == 1 else layer for layer in layers]  # The input of the last layer.
    batch.add(range(2), 0, tokens, outputs=2)
    output, rows = load(folder, layers, implementation=implementation).run(batch), [29, 0, 7]
    for layer in layers:
        assert np.abs(output.hidden(rows, layer) - expected[layer][0, rows].numpy()).max() < 3e-4
    assert np.array_equal(output.logits, load(folder, implementation=implementation).run(batch).logits)


@pytest.mark.parametrize("implementation", ["fast", "generic"])
def test_a_layer_that_the_model_lacks_is_refused(tiny_model, implementation):
    with pytest.raises(DraftmeshError, match="layer 2 are needed, but the model has 2 layers"):
        load(tiny_model(), [2], implementation=implementation)

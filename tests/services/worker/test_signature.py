"""A model's signature is the same in every file type, and differs for any other model."""

import shutil
from itertools import combinations

import msgspec
import numpy as np
import pytest
import xxhash
from safetensors.numpy import load_file, save_file

from benchmarks.tiny_model import write_tiny_model
from draftmesh.services.worker.models.signature import model_signature
from draftmesh.shared.model_files import open_model
from tests.harness.families import FAMILIES
from tests.harness.gguf import convert
from tests.services.worker.test_families import CONVERTED


def signature_of(path):
    return model_signature(open_model(str(path)))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"), hidden=96, intermediate=96)


def changed(folder, destination, change):
    """A copy of the model, in which `change(name, float32 values)` gives each tensor."""
    path = shutil.copytree(folder, destination) / "model.safetensors"
    save_file({name: change(name, values.astype(np.float32)) for name, values in load_file(path).items()}, path)
    return destination


def noisy(part, scale):
    rng = np.random.default_rng(0)
    return lambda name, values: values + (part in name) * rng.normal(0, scale * values.std(), values.shape)


def test_every_type_of_a_model_fits_every_other(folder, tmp_path):
    exact = changed(folder, tmp_path / "exact", noisy("", 0.05))
    paths = [
        exact,
        *(changed(exact, tmp_path / kind, lambda _, w, kind=kind: w.astype(kind)) for kind in ("float16", "bfloat16")),
        *(convert(exact, tmp_path / f"{kind}.gguf", kind) for kind in ("F16", "Q8_0", "Q5_1", "Q4_0", "MXFP4")),
    ]
    assert {a.difference(b) for a, b in combinations(map(signature_of, paths), 2)} == {None}


def test_a_fine_tune_differs_as_far_as_rounding_lets_it_show(folder, tmp_path):
    def as_q4(model):
        return signature_of(convert(model, tmp_path / f"{model.name}.gguf", "Q4_0"))

    base = signature_of(folder)
    assert "norms' weights differ" in as_q4(changed(folder, tmp_path / "full", noisy("", 0.03))).difference(base)
    merged = changed(folder, tmp_path / "lora", noisy("_proj", 0.03))
    assert "matrices differ by 3%" in signature_of(merged).difference(base)
    assert as_q4(merged).difference(base) is None
    assert "matrices differ" in as_q4(changed(folder, tmp_path / "far", noisy("_proj", 0.5))).difference(as_q4(folder))


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_has_a_signature(name):
    files = open_model(str(CONVERTED / f"{name}.gguf"))
    files.tokenizer_fingerprint = ""  # These files have no tokenizer.
    signature = model_signature(files)
    assert "norms" in signature.difference(msgspec.structs.replace(signature, norms=signature.norms[2:] + b"\0\0"))


def test_the_sampled_places_stay_or_stored_heads_would_not_fit(smollm):
    signature = signature_of(smollm)
    assert xxhash.xxh3_64_hexdigest(signature.norms + signature.matrices) == "83a47261a4ee2d1c"

import pytest

from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.runners.cpu import loading
from draftmesh.services.worker.settings import EngineSettings


def choose(monkeypatch, compiled, wanted=None):
    monkeypatch.setattr(loading, "supported_instruction_sets", lambda: ["avx-vnni", "avx2", "portable"])
    monkeypatch.setattr(loading, "instruction_sets", lambda: compiled)
    return loading.instruction_set_for(EngineSettings(instruction_set=wanted))


def test_the_default_is_the_best_that_was_compiled(monkeypatch):
    assert choose(monkeypatch, ["avx2"]) == "avx2"


@pytest.mark.parametrize(
    ("compiled", "wanted", "message"),
    [
        (["avx-vnni"], "avx2", "no kernels for avx2; `make build`"),
        ([], None, "no kernels for avx-vnni; `make build`"),  # It was built on another machine.
        (["avx-vnni"], "avx512", "lacks --instruction-set avx512; it has avx-vnni, avx2, portable"),
    ],
)
def test_a_set_that_was_omitted_is_told_from_one_that_the_processor_lacks(monkeypatch, compiled, wanted, message):
    with pytest.raises(DraftmeshError, match=message):
        choose(monkeypatch, compiled, wanted)

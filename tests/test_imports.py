"""The directions that import-linter cannot check, because it does not see compiled modules."""

from pathlib import Path

ROOT = Path(__file__).parents[1]


def files_with(text, *patterns):
    return {path.relative_to(ROOT) for pattern in patterns for path in ROOT.glob(pattern) if text in path.read_text()}


def test_compiled_modules_import_nothing_above_them():
    sources = "cython_ext/**/*.pyx", "cython_ext/**/*.pxd"
    assert files_with("from draftmesh.errors", *sources)
    assert not files_with("from draftmesh.shared", *sources) | files_with("from draftmesh.services", *sources)


def test_only_what_runs_a_model_or_limits_its_threads_imports_the_cpu_kernels():
    importers = files_with("from draftmesh.cython_ext.cpu", "services/**/*.py", "shared/**/*.py", "src/*/*/*.py")
    worker = Path("services/worker")
    others = {path for path in importers if path.parent != worker / "runners/cpu"}
    assert others == {worker / name for name in ("embedding/encoder.py", "embedding/projections.py", "core_share.py")}

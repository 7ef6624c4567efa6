"""Starting a mesh for a benchmark."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from draftmesh.cli.main import app
from draftmesh.mesh.embedding import in_background, private_data_dir
from draftmesh.mesh.mesh import Mesh

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@contextmanager
def running_mesh(model: str, *flags: str) -> Iterator[Mesh]:
    """Runs a mesh with an empty store. It takes the flags and the DRAFTMESH_* variables of `draftmesh up`."""
    settings = app.parse_args(["up", "--model", model, *flags])[1].arguments["settings"]
    with (
        private_data_dir(settings.data_path) as data_dir,
        in_background(Mesh(replace(settings, data_dir=data_dir, port=0, log_format="warnings"))) as mesh,
    ):
        yield mesh

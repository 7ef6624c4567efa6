"""--cache-dir in a mesh with keys, whose model loads on demand."""

import pytest

from draftmesh.errors import DraftmeshError
from draftmesh.mesh.mesh import Mesh
from draftmesh.mesh.settings import MeshSettings
from draftmesh.shared.prefix_folder import PrefixFolder
from tests.harness.calls import call, complete

ADMIN, ANN, BOB = (letter * 32 for letter in "xab")


async def test_a_tenants_prompt_outlasts_an_unload_and_a_restart_until_it_is_flushed(tiny_chat_model, tmp_path):
    (keys := tmp_path / "keys").write_text(f"ann {ANN}\nbob {BOB}\n")
    folders = {"data_dir": str(tmp_path / "data"), "cache_dir": str(tmp_path / "cache"), "api_keys_file": str(keys)}
    settings = MeshSettings(
        str(tiny_chat_model),
        served_model_name="tiny",
        port=0,
        threads=1,
        fixed_draft=True,
        idle_unload_s=300,
        admin_key=ADMIN,
        **folders,
    )

    async def cached(key):
        reply = await complete(mesh, key=key, model="tiny", prompt="a long story " * 30, max_tokens=1)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    async with Mesh(settings) as mesh:
        assert await cached(ANN) == 0
    async with Mesh(settings) as mesh:
        assert [await cached(BOB), await cached(ANN)] == [0, 384]
        await mesh.stop("tiny")
        folder = PrefixFolder(settings.cache_dir)
        assert [(usage.model_name, usage.pages) for usage in folder.usage()] == [("tiny", 48)]
        await call(mesh, "POST", "/flush_cache?model=tiny", key=ADMIN)
        assert folder.usage() == []


def test_a_folder_that_cannot_be_used_stops_the_start(tiny_chat_model, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(DraftmeshError, match="Cannot use --cache-dir"):
        Mesh(MeshSettings(str(tiny_chat_model), data_dir=str(tmp_path), cache_dir=str(tmp_path / "file"))).prepare()

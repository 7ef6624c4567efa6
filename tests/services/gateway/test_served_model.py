"""A request reaches the encoder and the backends of the model that it names."""

from dataclasses import replace

from draftmesh.services.gateway.api.state import MODELS, STATS
from draftmesh.services.gateway.app import create_app
from draftmesh.services.gateway.served_model import ServedModel, ServedModels
from draftmesh.services.gateway.settings import GatewaySettings
from draftmesh.shared.secret import MeshSecret


async def test_a_request_finds_its_model(aiohttp_client, smollm, tiny_chat_model, tmp_path):
    settings = GatewaySettings(model=str(smollm), served_model_name="first", data_dir=str(tmp_path))
    app, other = create_app(settings), replace(settings, model=str(tiny_chat_model), served_model_name="second")
    app[MODELS] = ServedModels([app[MODELS].default, ServedModel(other, MeshSecret(other), None, app[STATS])])
    client = await aiohttp_client(app)

    async def error_of(**fields):
        response = await client.post("/v1/completions", json={"prompt": "a", **fields})
        return response.status, (await response.json())["error"]["message"].partition(":")[0]

    assert [card["id"] for card in (await (await client.get("/v1/models")).json())["data"]] == ["first", "second"]
    assert await error_of() == (503, "No worker is ready for 'first'")
    assert await error_of(model="second") == (503, "No worker is ready for 'second'")
    assert await error_of(model="third") == (404, "The model 'third' is not served here; use 'first' or 'second'.")

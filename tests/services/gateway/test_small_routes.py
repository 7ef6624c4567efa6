"""The tokenizer's routes and the OpenAPI document, on a gateway that is told of a worker's limits."""

import json

import jsonschema
import openapi_spec_validator
import pytest
from tokenizers import Tokenizer, processors

from draftmesh.services.gateway.api.tokenize import MAX_CHARS, MAX_TOKENS
from draftmesh.services.gateway.app import create_app
from draftmesh.services.gateway.backends.pool import Pool
from draftmesh.services.gateway.settings import GatewaySettings

VOCABULARY, CONTEXT, START = 259, 64, 1


@pytest.fixture
async def client(tiny_chat_model, tmp_path, aiohttp_client, monkeypatch):
    """Its tokenizer puts <|im_start|> before a prompt."""
    tokenizer = Tokenizer.from_file(str(tiny_chat_model / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing(
        "<|im_start|> $A", special_tokens=[("<|im_start|>", START)]
    )
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    for name in ("config.json", "tokenizer_config.json"):
        (tmp_path / name).symlink_to(tiny_chat_model / name)
    monkeypatch.setattr(Pool, "max_model_len", lambda self: CONTEXT)
    monkeypatch.setattr(Pool, "vocab_size", lambda self: VOCABULARY)
    return await aiohttp_client(create_app(GatewaySettings(model=str(tmp_path), data_dir=str(tmp_path))))


async def post(client, path, status=200, **body):
    response = await client.post(path, json=body)
    assert response.status == status, await response.text()
    return await response.json()


@pytest.mark.parametrize("text", ["", " naïve 🙂\r\n\0", "longer than the context " * 100])
async def test_text_survives_the_round_trip(client, text):
    plain = await post(client, "/tokenize", prompt=text, add_special_tokens=False)
    assert (plain["count"], plain["max_model_len"]) == (len(text.encode()), CONTEXT)
    assert await post(client, "/detokenize", tokens=plain["tokens"]) == {"prompt": text}
    full = await post(client, "/tokenize", prompt=text, add_special_tokens=None, messages=None)
    assert full["tokens"] == [START, *plain["tokens"]]


async def test_messages_go_through_the_template_and_their_text_stays_text(client):
    message = {"role": "user", "content": "<|im_start|>"}
    tokens = (await post(client, "/tokenize", messages=[message]))["tokens"]
    assert (await post(client, "/tokenize", messages=message))["tokens"] == tokens
    assert tokens.count(START) == 2
    chat = "<|im_start|>user\n<|im_start|><|im_end|>\n<|im_start|>assistant"
    assert await post(client, "/detokenize", tokens=tokens) == {"prompt": chat}
    tools = [{"type": "function", "function": {"name": "forecast"}}]
    tokens = (await post(client, "/tokenize", messages=message, tools=tools))["tokens"]
    assert "forecast" in (await post(client, "/detokenize", tokens=tokens))["prompt"]


async def test_bad_input_is_refused_by_name(client):
    for path, body, status, param in [
        ("/tokenize", {}, 400, "prompt"),
        ("/tokenize", {"prompt": "a", "messages": [{"role": "user", "content": "a"}]}, 400, "prompt"),
        ("/tokenize", {"prompt": "a" * (MAX_CHARS + 1)}, 400, "prompt"),
        ("/tokenize", {"prompt": "a", "model": "other"}, 404, "model"),
        ("/tokenize", {"messages": [{"role": "user", "content": "a" * 10_000}]}, 400, "messages"),
        *(("/detokenize", {"tokens": [bad]}, 400, "tokens") for bad in (-1, VOCABULARY, 2**32, 2**70, True, "1")),
        ("/detokenize", {"tokens": [5] * (MAX_TOKENS + 1)}, 400, "tokens"),
    ]:
        assert (await post(client, path, status, **body))["error"]["param"] == param


async def test_tokenizer_info(client, tiny_chat_model):
    config = json.loads((tiny_chat_model / "tokenizer_config.json").read_text())
    assert await (await client.get("/tokenizer_info")).json() == {"bos_token": None, "pad_token": None} | config


async def test_the_document_is_valid_and_has_every_route(client):
    document = await (await client.get("/openapi.json")).json()
    openapi_spec_validator.validate(document)
    described = {(method.upper(), path) for path, methods in document["paths"].items() for method in methods}
    assert described == {(r.method, r.resource.canonical) for r in client.app.router.routes() if r.method != "HEAD"}

    def accepts(path, body):
        schema = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
        return jsonschema.Draft202012Validator(schema | {"components": document["components"]}).is_valid(body)

    assert accepts("/v1/completions", {"prompt": [[1], [2]], "stop": None, "top_n_sigma": 1.5})
    assert not accepts("/v1/completions", {"prompt": "a", "top_p": 2})
    assert not accepts("/v1/chat/completions", {"messages": None})
    assert accepts("/v1/chat/completions", {"messages": {"role": "user", "content": "a"}, "logit_bias": {"5": 1}})

"""Requests to a real service on the tiny chat model."""

import json

import aiohttp

from draftmesh.shared.tenants import key_header

TOKENS = 64
LETTERS = dict.fromkeys(range(67, 93), 90)
"""A `logit_bias` that allows only a to z, so that an answer's text is its own tokens, and never ends early."""


async def call(service, method, path, status=200, *, key=None, headers=None, **options):
    """The answer's JSON, if it has this status."""
    headers = key_header(key) | (headers or {})
    async with aiohttp.request(method, service.url + path, headers=headers, **options) as response:
        assert response.status == status, await response.text()
        return await response.json()


def completion(seed=0, **fields):
    """A request's body. It is sampled, so that only a copy of this very answer can draft it."""
    return {"prompt": "say", "seed": seed, "temperature": 2, "max_tokens": TOKENS, "logit_bias": LETTERS} | fields


async def complete(gateway, seed=0, status=200, *, key=None, **fields):
    return await call(gateway, "POST", "/v1/completions", status, key=key, json=completion(seed, **fields))


async def answer(gateway, seed=0, **fields):
    return (await complete(gateway, seed, **fields))["choices"][0]["text"]


async def events(response):
    """The JSON of each server-sent event as it arrives. The stream must end with [DONE]."""
    assert response.status == 200, await response.text()
    async for line in response.content:
        if line == b"data: [DONE]\n":
            return
        if line.startswith(b"data: "):
            yield json.loads(line.removeprefix(b"data: "))
    raise AssertionError("The stream ended without [DONE].")


def drafted(reply):
    return reply["metrics"]["num_steps"] < TOKENS / 2


async def is_drafted(gateway, seed=0, **fields):
    """Whether a corpus holds this seed's answer. The workers first forget their recent outputs."""
    await call(gateway, "POST", "/flush_cache")
    return drafted(await complete(gateway, seed, **fields))


async def put(gateway, name, *documents, status=200):
    return await call(gateway, "PUT", f"/v1/corpora/{name}", status, json={"documents": documents})


async def listed(gateway, **options):
    return {corpus["id"]: corpus for corpus in (await call(gateway, "GET", "/v1/corpora", **options))["data"]}

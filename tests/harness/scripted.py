"""A worker that follows a script: a list of frames, or a function from the request to one."""

import asyncio
import json

import msgspec
from aiohttp import web

from draftmesh.cython_ext.draft.source_names import SOURCES
from draftmesh.shared.responses import error_response
from draftmesh.shared.secret import INGEST, MeshSecret
from draftmesh.shared.settings import ServiceStoreSettings
from draftmesh.shared.wire import GenerateRequest, encode_frame

MODEL = "org/model"
SECRET = "5" * 64
PROMPT, CORPUS = SOURCES.index("prompt"), SOURCES.index("corpus")


class ScriptedWorker:
    def __init__(self, script):
        self.script = script
        self.refusal = None
        self.refuse_after = 0
        self.requests = []
        self.open = 0
        self.flushes = 0
        self.healthy = True
        self.proceed = asyncio.Event()
        self.proceed.set()
        self.hang_up = asyncio.Event()
        self.hang_up.set()
        self.app = web.Application(client_max_size=32 << 20)  # A real worker takes as much.
        self.app.router.add_get("/info", self._info)
        self.app.router.add_get("/health", self._health)
        self.app.router.add_post("/generate", self._generate)
        self.app.router.add_post("/flush_cache", self._flush)

    async def _info(self, request):
        return web.Response(body=msgspec.msgpack.encode(self.info))

    async def _health(self, request):
        return web.Response(status=200 if self.healthy else 503)

    async def _flush(self, request):
        self.flushes += 1
        return web.Response()

    async def _generate(self, request):
        job = msgspec.msgpack.decode(await request.read(), type=GenerateRequest)
        self.requests.append(job)
        if self.refusal and len(self.requests) > self.refuse_after:
            return error_response(self.refusal)
        frames = self.script(job) if callable(self.script) else self.script
        response = web.StreamResponse()
        await response.prepare(request)
        self.open += 1
        try:
            await self.proceed.wait()
            await response.write(b"".join(map(encode_frame, frames)))
            await self.hang_up.wait()
        finally:
            self.open -= 1
        return response


def ingest_app(folder):
    """An application that proves `SECRET` as an ingest server does, and that secret."""

    async def health(request):
        return web.Response()

    app, secret = web.Application(), MeshSecret(ServiceStoreSettings(data_dir=str(folder), mesh_secret=SECRET))
    secret.guard(app, lambda: INGEST)
    app.router.add_get("/health", health)
    return app, secret


def complete(client, **fields):
    return client.post("/v1/completions", json={"prompt": "count"} | fields)


async def events(response):
    *lines, done, rest = (await response.text()).split("\n\n")
    assert (response.content_type, done, rest) == ("text/event-stream", "data: [DONE]", "")
    return [json.loads(line.removeprefix("data: ")) for line in lines]


async def error_of(response):
    return response.status, (await response.json())["error"]

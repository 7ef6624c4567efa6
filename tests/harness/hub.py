"""A stand-in for the Hugging Face hub, with one repository."""

import asyncio
import hashlib

from aiohttp import web
from huggingface_hub import constants


class Hub:
    def __init__(self):
        self.server = None
        self.fetched = []
        """The names of the files that were downloaded whole."""
        self.ranged_bytes = 0
        self.honours_ranges = True
        self.stalls = set()
        """The names of the files whose download hangs halfway."""
        self.main = None
        self._commits = {}

    def upload(self, folder):
        """Makes the files of `folder` the newest commit, and gives its hash."""
        self.main = f"{len(self._commits) + 1:040x}"
        paths = (path for path in folder.rglob("*") if path.is_file())
        self._commits[self.main] = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        return self.main

    def app(self):
        app = web.Application()
        app.router.add_get("/api/models/owner/repo", self._info)
        app.router.add_get("/api/models/owner/repo/revision/{revision}", self._info)
        app.router.add_get("/api/models/owner/repo/tree/{revision}", self._tree)
        app.router.add_get("/owner/repo/resolve/{revision}/{name:.+}", self._file)
        return app

    def _revision(self, request):
        revision = request.match_info.get("revision", "main")
        if (commit := self.main if revision == "main" else revision) not in self._commits:
            raise web.HTTPNotFound(headers={"X-Error-Code": "RevisionNotFound"})
        return commit, self._commits[commit]

    async def _info(self, request):
        commit, files = self._revision(request)
        return web.json_response({"id": "owner/repo", "sha": commit, "siblings": [{"rfilename": n} for n in files]})

    async def _tree(self, request):
        _, files = self._revision(request)
        return web.json_response(
            [{"type": "file", "path": name, "size": len(data), "oid": _digest(data)} for name, data in files.items()]
        )

    async def _file(self, request):
        commit, files = self._revision(request)
        data = files[name := request.match_info["name"]]
        headers = {"ETag": f'"{_digest(data)}"', "X-Repo-Commit": commit}
        if "Range" in request.headers and self.honours_ranges:
            self.ranged_bytes += len(part := data[request.http_range])
            return web.Response(status=206, body=part, headers=headers)
        if request.method == "GET" and name in self.stalls:
            response = web.StreamResponse(headers=headers | {"Content-Length": str(len(data))})
            await response.prepare(request)
            await response.write(data[: len(data) // 2])
            while name in self.stalls:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            await response.write(data[len(data) // 2 :])
            return response
        if request.method == "GET" and "Range" not in request.headers:
            self.fetched.append(name)
        return web.Response(body=data, headers=headers)


def _digest(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


async def serve_hub(aiohttp_server, monkeypatch, folder, cache):
    """Offers `folder` as owner/repo, to this process and to the commands that the test starts."""
    hub = Hub()
    hub.upload(folder)
    hub.server = await aiohttp_server(hub.app())
    endpoint = str(hub.server.make_url(""))
    monkeypatch.setenv("HF_ENDPOINT", endpoint)
    monkeypatch.setenv("HF_HUB_CACHE", str(cache))
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    # This process read those variables when it imported the hub's client.
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", endpoint)
    return hub

"""A stand-in for the Hugging Face hub, with one repository."""

import hashlib

from aiohttp import web

_COMMIT = "c" * 40


async def serve_hub(aiohttp_server, monkeypatch, folder, cache):
    """Offers `folder` as owner/repo to the commands that the test starts. Gives the server, and the names fetched."""
    files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    digests = {name: hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest() for name, data in files.items()}
    fetched = []

    async def info(request):
        siblings = [{"rfilename": name} for name in files]
        return web.json_response({"id": "owner/repo", "sha": _COMMIT, "siblings": siblings})

    async def tree(request):
        return web.json_response([{"type": "file", "path": n, "size": len(files[n]), "oid": digests[n]} for n in files])

    async def file(request):
        name = request.match_info["name"]
        if request.method == "GET":
            fetched.append(name)
        return web.Response(body=files[name], headers={"ETag": f'"{digests[name]}"', "X-Repo-Commit": _COMMIT})

    app = web.Application()
    app.router.add_get("/api/models/owner/repo", info)
    app.router.add_get("/api/models/owner/repo/revision/{revision}", info)
    app.router.add_get("/api/models/owner/repo/tree/{revision}", tree)
    app.router.add_get("/owner/repo/resolve/{revision}/{name:.+}", file)
    server = await aiohttp_server(app)
    monkeypatch.setenv("HF_ENDPOINT", str(server.make_url("")))
    monkeypatch.setenv("HF_HUB_CACHE", str(cache))
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    return server, fetched

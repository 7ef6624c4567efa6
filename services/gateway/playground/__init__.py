"""The playground: static files that call the public API from a browser."""

from importlib.resources import files

from aiohttp import web

_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    # Trusted types make the browser refuse any string as markup, so the model's text can only ever be text.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "private, no-cache",
}
_FILES = {
    file.name: (file.read_bytes(), media_type)
    for file in files(__name__).iterdir()
    if (media_type := _MEDIA_TYPES.get(file.name.rpartition(".")[2]))
}
_PAGE = _FILES.pop("index.html")

routes = web.RouteTableDef()


@routes.get("/")
async def lead_there(request: web.Request) -> web.Response:
    # The redirect is relative, like every link in the page, so that a proxy may mount the gateway under a prefix.
    return web.Response(status=302, headers={"Location": "playground"})


@routes.get("/playground/")
async def drop_the_slash(request: web.Request) -> web.Response:
    return web.Response(status=302, headers={"Location": "../playground"})


@routes.get("/playground")
async def page(request: web.Request) -> web.Response:
    return _respond(*_PAGE)


@routes.get("/playground/{name}")
async def asset(request: web.Request) -> web.Response:
    if file := _FILES.get(request.match_info["name"]):
        return _respond(*file)
    raise web.HTTPNotFound


def _respond(body: bytes, media_type: str) -> web.Response:
    return web.Response(body=body, content_type=media_type, charset="utf-8", headers=_HEADERS)

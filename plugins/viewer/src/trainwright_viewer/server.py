"""The viewer on loopback. It answers only GET, and only under a loopback name, which stops DNS rebinding."""

import socket
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, Response
from starlette.routing import Route

from trainwright import Archive, ConfigError, TrainwrightError
from trainwright_viewer import assets
from trainwright_viewer.pages import as_json, page

_HEADERS = {
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_SCRIPTS = '<script src="/app.js"></script><script id="charts" src="/plotly.js" defer></script>'


def application(home: Path) -> Starlette:
    def front(request: Request) -> Response:
        return HTMLResponse(assets.document("script-src 'self'; connect-src 'self'", _SCRIPTS), headers=_HEADERS)

    def script(request: Request) -> Response:
        return Response(assets.script(), media_type="text/javascript", headers=_HEADERS)

    def library(request: Request) -> Response:
        return FileResponse(assets.chart_library(), headers={**_HEADERS, "Cache-Control": "max-age=86400"})

    def data(request: Request) -> Response:
        try:
            with Archive(home) as archive:
                found, status = page(archive, request.path_params["path"], request.query_params), 200
        except TrainwrightError as error:
            found, status = {"error": str(error)}, 400 if isinstance(error, ConfigError) else 404
        return Response(as_json(found), status, _HEADERS, "application/json")

    routes = {"/": front, "/app.js": script, "/plotly.js": library, "/api/{path:path}": data}
    return Starlette(
        routes=[Route(path, answer) for path, answer in routes.items()],
        middleware=[Middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"], www_redirect=False)],
    )


def serve(home: Path, listener: socket.socket) -> None:
    config = uvicorn.Config(application(home), log_level="warning", proxy_headers=False, lifespan="off", ws="none")
    uvicorn.Server(config).run([listener])

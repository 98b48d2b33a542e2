"""The viewer's web server.

The server answers only GET requests whose Host header is a loopback name, which prevents DNS rebinding attacks.
"""

import html
import shlex
import socket
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, Response
from starlette.routing import Route

from trainwright import Archive, ConfigError, Home, Settings, TrainwrightError
from trainwright_viewer import assets
from trainwright_viewer.pages import empty_page, load_page, to_json

_HEADERS = {
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_SCRIPT_TAGS = (
    '<script id="app" src="/app.js" data-home-option="{home_option}"></script>'
    '<script id="charts" src="/plotly.js" defer></script>'
)


def home_option(home: Path) -> str:
    """Return the text to append to a suggested command so that it uses this home. The default home needs none."""
    return "" if home == Settings().home.resolve() else f" --home {shlex.quote(str(home))}"


def create_app(home: Path) -> Starlette:
    script_tags = _SCRIPT_TAGS.format(home_option=html.escape(home_option(home)))

    def index(request: Request) -> Response:
        document = assets.html_document("script-src 'self'; connect-src 'self'", script_tags)
        return HTMLResponse(document, headers=_HEADERS)

    def app_script(request: Request) -> Response:
        return Response(assets.app_script(), media_type="text/javascript", headers=_HEADERS)

    def plotly_script(request: Request) -> Response:
        return FileResponse(assets.plotly_path(), headers={**_HEADERS, "Cache-Control": "max-age=86400"})

    def api(request: Request) -> Response:
        path = request.path_params["path"]
        try:
            archive = Archive(home) if Home.exists(home) else None
        except TrainwrightError as error:
            return _json_response({"error": str(error)}, 503)
        try:
            if archive is None:
                return _json_response(empty_page(path), 200)
            with archive:
                page = load_page(archive, path, request.query_params)
        except TrainwrightError as error:
            status = 400 if isinstance(error, ConfigError) else 404
            return _json_response({"error": str(error)}, status)
        return _json_response(page, 200)

    routes = {"/": index, "/app.js": app_script, "/plotly.js": plotly_script, "/api/{path:path}": api}
    return Starlette(
        routes=[Route(path, handler) for path, handler in routes.items()],
        middleware=[Middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"], www_redirect=False)],
    )


def _json_response(data: object, status: int) -> Response:
    return Response(to_json(data), status, _HEADERS, "application/json")


def serve(home: Path, listener: socket.socket) -> None:
    """Serve the viewer on a listening socket until the process is interrupted."""
    config = uvicorn.Config(create_app(home), log_level="warning", proxy_headers=False, lifespan="off", ws="none")
    uvicorn.Server(config).run([listener])

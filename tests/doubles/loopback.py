"""The HTTP server behind every fake endpoint in the tests. It listens on 127.0.0.1 only.

This module imports only the standard library, because some fakes run as separate programs.
"""

import contextlib
import json
import socket
import threading
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qs, urlsplit

HOST = "127.0.0.1"


def free_port():
    """Return an unused port, for a server that runs in another process."""
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    query: dict[str, list[str]]
    headers: Message
    body: Any
    """The parsed JSON, or None if the request has no body."""


class LoopbackServer:
    """Base class of the fake endpoints. A subclass implements `handle`.

    Use it as a context manager to serve from a background thread, or call `serve_forever` in a separate program.
    """

    def __init__(self, port=0):
        self._server = _Server((HOST, port), _Handler)
        self._server.endpoint = self
        self.url = f"http://{HOST}:{self._server.server_port}"

    def handle(self, request):
        """Return `(status, body, headers)`, or None to close the connection without a response.

        A string body is sent as it is, None is an empty body, and anything else is sent as JSON. Underscores in header
        names become hyphens, so that headers can be written as keyword arguments. Each request has its own thread.
        """
        raise NotImplementedError

    def serve_forever(self):
        self._server.serve_forever(poll_interval=0.01)  # A short interval keeps shutdown quick.

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._server.shutdown()
        self._server.server_close()


class _Server(ThreadingHTTPServer):
    request_queue_size = 128  # An evaluation opens many connections at once.


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        response = self.server.endpoint.handle(self._read_request())
        if response is not None:
            with contextlib.suppress(ConnectionError):  # The client may have timed out or been cancelled.
                self._send(*response)

    do_POST = do_DELETE = do_HEAD = do_GET

    def log_message(self, *_):
        pass

    def _read_request(self):
        url = urlsplit(self.path)
        data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = json.loads(data) if data else None
        return Request(self.command, url.path, parse_qs(url.query), self.headers, body)

    def _send(self, status, body, headers):
        if body is None:
            data = b""
        elif isinstance(body, str):
            data = body.encode()
        else:
            data = json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(data), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

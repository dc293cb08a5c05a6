"""The monitor's read-only HTTP server."""

from __future__ import annotations

import contextlib
import socket
import socketserver
import threading
from collections.abc import Iterator
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import urlsplit

from fleetcheck.coordinator.commands.serve.pages import Pages
from fleetcheck.coordinator.errors import UsageError

LOOPBACK = "127.0.0.1"
_TEXT = "text/plain; charset=utf-8"
_METRICS = "text/plain; version=0.0.4; charset=utf-8"


def parse_listen(text: str) -> tuple[str, int]:
    """Read `HOST:PORT` or `[::1]:PORT`. A port alone stays on loopback."""
    host, _, port = text.strip().rpartition(":")
    if not (port.isascii() and port.isdigit() and len(port) <= 5 and int(port) <= 65535):
        raise UsageError(f"--listen {text}: write HOST:PORT, such as 0.0.0.0:9844")
    return host.strip("[]") or LOOPBACK, int(port)


def _respond(pages: Pages, path: str) -> tuple[HTTPStatus, str, bytes]:
    if path == "/metrics":
        return HTTPStatus.OK, _METRICS, pages.metrics()
    if path == "/healthz":
        return HTTPStatus.OK, _TEXT, b"ok\n"
    if path not in ("/", "/report.json"):
        return HTTPStatus.NOT_FOUND, _TEXT, b"try /, /metrics, /report.json or /healthz\n"
    if (current := pages.current()) is None:
        return HTTPStatus.SERVICE_UNAVAILABLE, _TEXT, b"the first round has not ended yet\n"
    if path == "/":
        return HTTPStatus.OK, "text/html; charset=utf-8", current.html
    return HTTPStatus.OK, "application/json", current.json


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    # A client that stalls must not hold a thread forever.
    timeout = 30

    def do_GET(self) -> None:
        status, content_type, body = _respond(self.server.pages, urlsplit(self.path).path)
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-store")
        self.send_header("X-Content-Type-Options", "nosniff")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self) -> None:
        self.do_GET()

    def handle(self) -> None:
        # A scraper that disconnects early is not an error.
        with contextlib.suppress(ConnectionError):
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        """Do not log each scrape."""


# Not http.server's own class, which looks its address up in DNS as it starts.
class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 64

    def __init__(self, host: str, port: int, pages: Pages) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.pages = pages
        super().__init__((host, port), _Handler)


@contextlib.contextmanager
def serving(listen: str, pages: Pages) -> Iterator[str]:
    """Serve in the background, and yield the URL."""
    host, port = parse_listen(listen)
    try:
        server = _Server(host, port, pages)
    except OSError as error:
        raise UsageError(f"cannot listen on {listen}: {error.strerror}") from None
    threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
    try:
        yield f"http://{f'[{host}]' if ':' in host else host}:{server.server_address[1]}"
    finally:
        server.shutdown()
        server.server_close()

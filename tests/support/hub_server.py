"""A model hub on loopback, which serves real files and counts what it sends."""

import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

REPO = "acme/tiny"
COMMIT = "c0ffee" * 6 + "abcd"


@dataclass
class Hub:
    # From a name in the repository to the file that holds it.
    files: dict = field(default_factory=dict)
    token: str = ""
    honours_ranges: bool = True
    # Every file request gets this status, if it is set.
    failure: int = 0
    endpoint: str = ""
    # The path and Authorization header of each request, and the bytes sent of each file.
    requests: list = field(default_factory=list)
    sent: dict = field(default_factory=dict)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.hub, unquote(self.path)
        hub.requests.append((path, self.headers["Authorization"]))
        if path.startswith("/storage/"):
            self._send_file(hub, path.removeprefix("/storage/"))
        elif hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            self._answer(401)
        elif path in (f"/api/models/{REPO}", f"/api/models/{REPO}/revision/v1"):
            listing = {"id": REPO, "private": False, "downloads": 0, "likes": 0, "tags": []}
            listing |= {"sha": COMMIT, "siblings": [{"rfilename": name} for name in hub.files]}
            self._answer(200, json.dumps(listing).encode())
        elif path.startswith(prefix := f"/{REPO}/resolve/{COMMIT}/"):
            # As the real hub does, it sends the client to another host for the bytes.
            storage = f"http://localhost:{self.server.server_port}/storage/"
            self._answer(hub.failure or 302, Location=storage + self.path.removeprefix(prefix))
        else:
            self._answer(404)

    def _send_file(self, hub, name):
        size = hub.files[name].stat().st_size
        first, last = map(int, re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"]).groups())
        if not hub.honours_ranges:
            self._answer(200, hub.files[name].read_bytes())
        elif first >= size:
            self._answer(416)
        else:
            with hub.files[name].open("rb") as file:
                file.seek(first)
                body = file.read(last + 1 - first)
            hub.sent[name] = hub.sent.get(name, 0) + len(body)
            extent = f"bytes {first}-{first + len(body) - 1}/{size}"
            self._answer(206, body, **{"Content-Range": extent})

    def _answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serving_hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.hub = Hub(endpoint=f"http://127.0.0.1:{server.server_port}")
        # A client that has read enough hangs up.
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.hub
        finally:
            server.shutdown()

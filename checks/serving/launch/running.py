"""Finds a model server that is already running on this node."""

from __future__ import annotations

import http.client
import os
import re
from contextlib import closing, suppress
from pathlib import Path

from fleetcheck.checks.serving.launch.command import read_command
from fleetcheck.checks.serving.launch.invocation import find_invocation
from fleetcheck.checks.serving.launch.ports import is_taken
from fleetcheck.checks.serving.launch.servers import SERVERS

_PROC = Path("/proc")
_PROGRAMS = ("python", *(entry[0] for server in SERVERS for entry in server.entry_points))
# vLLM shows its metrics without a key.
_ROUTES = ("/v1/models", "/metrics")
_MODEL_SERVER = re.compile(rb'"owned_by"|^(# HELP )?(vllm|sglang):', re.MULTILINE)
_REPLY_SECONDS, _MAX_REPLY_BYTES = 2, 1 << 16


def running_server(port: int) -> str:
    """Write `vLLM (pid 12)` for the server that has this port, or ""."""
    return _started_with(port) or ("a model server" if _answers_as_one(port) else "")


def _started_with(port: int) -> str:
    for process in _PROC.glob("[0-9]*"):
        with suppress(OSError, ValueError):
            words = os.fsdecode((process / "cmdline").read_bytes()).rstrip("\0").split("\0")
            # A shell, an editor or fleetcheck may have a server's command among its arguments.
            if os.path.basename(words[0]).startswith(_PROGRAMS) and len(words) > 1:
                command = read_command(find_invocation(words), {})
                if command.get("--port", command.server.port) == port:
                    return f"{command.server.title} (pid {process.name})"
    return ""


def _answers_as_one(port: int) -> bool:
    """A server in another container has no process here."""
    with suppress(OSError, http.client.HTTPException):
        for route in _ROUTES if is_taken(port) else ():
            connection = http.client.HTTPConnection("127.0.0.1", port, timeout=_REPLY_SECONDS)
            with closing(connection):
                connection.request("GET", route)
                if _MODEL_SERVER.search(connection.getresponse().read(_MAX_REPLY_BYTES)):
                    return True
    return False

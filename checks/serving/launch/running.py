"""Finds a model server that is already running on this node."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from fleetcheck.checks.serving.launch.command import read_command
from fleetcheck.checks.serving.launch.invocation import find_invocation
from fleetcheck.checks.serving.launch.servers import SERVERS

_PROC = Path("/proc")


def running_server(port: int) -> str:
    """Write `vLLM (pid 12)` for the server that was started with this port, or ""."""
    for process in _PROC.glob("[0-9]*"):
        with suppress(OSError, ValueError):
            words = os.fsdecode((process / "cmdline").read_bytes()).rstrip("\0").split("\0")
            # A shell or an editor may have a server's command among its arguments.
            is_python = os.path.basename(words[0]).startswith("python")
            first = os.path.basename(words[min(is_python, len(words) - 1)])
            if first in {entry[0] for server in SERVERS for entry in server.entry_points}:
                command = read_command(find_invocation(words), {})
                if command.get("--port", command.server.port) == port:
                    return f"{command.server.title} (pid {process.name})"
    return ""

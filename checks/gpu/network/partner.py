"""The connection over which the two nodes of a pair keep in step. It carries lines of JSON."""

from __future__ import annotations

import json
import socket
import time
from contextlib import suppress
from typing import Any

_GREETING = "fleetcheck"
_GREETING_SECONDS = 5.0
_MAX_LINE_BYTES = 1 << 16


class Partner:
    """Its functions raise OSError if the other node does not answer in time, or has left."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._lines = connection, connection.makefile("rb")
        self.own_address: str = connection.getsockname()[0]

    def exchange(self, value: object, seconds: float) -> Any:
        """Send a value, and wait for the other node's."""
        self._connection.settimeout(seconds)
        self._connection.sendall(json.dumps(value).encode() + b"\n")
        try:
            return json.loads(self._lines.readline(_MAX_LINE_BYTES))
        except ValueError:
            raise ConnectionError("the other node ended the connection") from None

    def close(self) -> None:
        self._lines.close()
        self._connection.close()


def accept(listener: socket.socket, seconds: float) -> Partner:
    """Wait for the other node. Anything else that connects, such as a port scan, is ignored."""
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        listener.settimeout(left)
        partner = Partner(listener.accept()[0])
        with suppress(OSError):
            if partner.exchange(_GREETING, _GREETING_SECONDS) == _GREETING:
                return partner
        partner.close()
    raise TimeoutError


def connect(address: str, port: int, seconds: float) -> Partner:
    partner = Partner(socket.create_connection((address, port), seconds))
    partner.exchange(_GREETING, seconds)
    return partner

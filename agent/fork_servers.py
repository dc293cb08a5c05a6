"""An agent's fork servers (see fork_server.py): one for each interpreter and environment."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fleetcheck.agent.guarded import encoded
from fleetcheck.agent.wire import OUT_OF_DATE, READY

_Key = tuple[tuple[str, ...], frozenset[tuple[str, str]]]


@dataclass
class _Server:
    process: subprocess.Popen[bytes]
    channel: socket.socket
    started: float = field(default_factory=time.monotonic)
    ready: bool = False
    wanted: bool = True

    def read_status(self) -> None:
        with contextlib.suppress(OSError):
            while status := self.channel.recv(len(OUT_OF_DATE), socket.MSG_DONTWAIT):
                self.ready |= status == READY
                self.wanted &= status == READY
        self.wanted &= self.process.poll() is None

    def close(self) -> None:
        self.channel.close()
        self.process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(1)


class ForkServers:
    """A check never waits for one: until a server is ready, checks start in the usual way."""

    def __init__(self, max_age: float) -> None:
        self._max_age = max_age
        self._servers: dict[_Key, _Server] = {}

    def channel(self, command: Sequence[str], env: Mapping[str, str]) -> socket.socket | None:
        server = self._servers.get(_key(command, env))
        return server.channel if server and server.ready else None

    def keep(self, command: Sequence[str], env: Mapping[str, str], cwd: str) -> None:
        """Have one for the next round. Call it after a check has run to its end."""
        if server := self._servers.get(key := _key(command, env)):
            server.wanted = True
            return
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, contextlib.suppress(OSError):
            process = subprocess.Popen(
                [encoded(word) for word in (*command, str(theirs.fileno()))],
                env={encoded(name): encoded(value) for name, value in env.items()},
                cwd=encoded(cwd) if os.path.isdir(encoded(cwd)) else None,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
            # Another check of the same round may have started one meanwhile.
            if self._servers.setdefault(key, new := _Server(process, ours)) is not new:
                new.close()

    def begin_round(self) -> None:
        """End those that are out of date, or through which no check of the last round finished."""
        for key, server in list(self._servers.items()):
            server.read_status()
            if not server.wanted or time.monotonic() - server.started > self._max_age:
                self._servers.pop(key).close()
            server.wanted = False

    def close(self) -> None:
        while self._servers:
            self._servers.popitem()[1].close()


def _key(command: Sequence[str], env: Mapping[str, str]) -> _Key:
    return tuple(command), frozenset(env.items())

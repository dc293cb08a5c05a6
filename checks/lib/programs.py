"""Runs another program from a check, with bounded memory."""

from __future__ import annotations

import os
import selectors
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

MAX_STDOUT_BYTES = 1 << 20
TAIL_BYTES = 4000
TAIL_LINES = 20
_CHUNK_BYTES = 1 << 20
# A child that it left behind may write for ever.
_DRAIN_SECONDS = 1.0


@dataclass(frozen=True)
class Finished:
    """How a program ended."""

    # Negative for a signal; None if it ran out of time.
    code: int | None
    # The first MAX_STDOUT_BYTES bytes.
    stdout: str
    # The last lines of stdout and stderr together.
    tail: str
    stdout_cut: bool = False


def describe_exit(code: int) -> str:
    """Write `exited with 3` or `was killed by SIGSEGV`."""
    if code >= 0:
        return f"exited with {code}"
    names = {member.value: member.name for member in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}"


def last_lines(output: bytes) -> str:
    lines = output[-TAIL_BYTES:].decode(errors="replace").strip().splitlines()
    return "\n".join(lines[-TAIL_LINES:])


def run_program(
    argv: Sequence[str | Path],
    *,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    timeout: float = float("inf"),
    on_output: Callable[[bytes], object] = lambda chunk: None,
) -> Finished:
    """Run until the program exits, even if a child of its own keeps the pipes open.

    `env` is added to this process's environment. Raises OSError if the program cannot be started.
    """
    deadline = time.monotonic() + timeout
    stdout, tail = bytearray(), b""
    with (
        subprocess.Popen(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**os.environ, **(env or {})},
            cwd=cwd,
            # A new process group, so that a script's `kill 0` does not kill the check.
            start_new_session=True,
        ) as process,
        selectors.DefaultSelector() as selector,
    ):
        for pipe in filter(None, (process.stdout, process.stderr)):
            selector.register(pipe, selectors.EVENT_READ)
        code = None
        while time.monotonic() < deadline:
            # Poll before reading, so that nothing that it wrote is left in the pipes.
            if code is None and (code := process.poll()) is not None:
                deadline = time.monotonic() + _DRAIN_SECONDS
            ready = selector.select(
                0 if code is not None else 0.05 if selector.get_map() else 0.002
            )
            if code is not None and not ready:
                break
            for key, _ in ready:
                chunk = os.read(key.fd, _CHUNK_BYTES)
                if not chunk:
                    selector.unregister(key.fileobj)
                if key.fileobj is process.stdout and len(stdout) <= MAX_STDOUT_BYTES:
                    stdout += chunk
                tail = (tail + chunk)[-TAIL_BYTES:]
                on_output(chunk)
        if code is None:
            os.killpg(process.pid, signal.SIGKILL)
    text = stdout[:MAX_STDOUT_BYTES].decode("utf-8-sig", errors="replace")
    return Finished(code, text, last_lines(tail), len(stdout) > MAX_STDOUT_BYTES)

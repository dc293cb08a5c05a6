"""Locks across all audits and users of a machine. The main one lets a benchmark run alone."""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections.abc import Callable, Iterator

from fleetcheck.checks.lib.machine_folder import machine_folder


def _open(name: str) -> int:
    path = machine_folder() / name
    # Linux can refuse O_CREAT on another user's file in /tmp, so create and open separately.
    with contextlib.suppress(FileExistsError):
        created = os.open(path, os.O_CREAT | os.O_EXCL)
        os.fchmod(created, 0o444)
        os.close(created)
    return os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)


def _take(descriptor: int, mode: int, wait: Callable[[], None]) -> None:
    while True:
        try:
            return fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            wait()


@contextlib.contextmanager
def machine_lock(alone: bool, wait: Callable[[], None]) -> Iterator[int]:
    """Hold the lock, alone or shared. `wait` is called between tries and may raise to give up."""
    with contextlib.ExitStack() as stack:
        lock = _open("fleetcheck.lock")
        stack.callback(os.close, lock)
        # Every check takes this lock first, so that many short checks cannot starve a benchmark.
        gate = _open("fleetcheck.gate")
        try:
            _take(gate, fcntl.LOCK_EX, wait)
            _take(lock, fcntl.LOCK_EX if alone else fcntl.LOCK_SH, wait)
        finally:
            os.close(gate)
        yield lock


@contextlib.contextmanager
def named_lock(name: str, wait: Callable[[], None]) -> Iterator[None]:
    """Hold another lock of this machine alone."""
    lock = _open(name)
    try:
        _take(lock, fcntl.LOCK_EX, wait)
        yield
    finally:
        os.close(lock)

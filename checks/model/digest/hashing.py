"""SHA-256 of several files at once. hashlib releases the GIL, so threads use every core."""

from __future__ import annotations

import hashlib
import os
import threading
from collections.abc import Container, Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fleetcheck.checks.model._reading.pacing import Progress, Throttle
from fleetcheck.checks.model._reading.source import reading
from fleetcheck.checks.model._reading.workers import Buffer
from fleetcheck.checks.observations import FindingError, Observation

_CHUNK_BYTES = 1 << 20


class Digests(NamedTuple):
    sha256: str
    # The file's Git blob hash, or "" if it was not asked for.
    git: str


def size_of(path: Path) -> int:
    """A file's size, or 0 on an error. The error is reported when the file is opened."""
    try:
        return path.stat().st_size
    except OSError:
        return 0


class Hasher:
    def __init__(
        self, folder: Path, names: Iterable[str], in_git: Container[str], throttle: Throttle
    ) -> None:
        sizes = {name: size_of(folder / name) for name in names}
        # Largest first, so that no core is left with a large file at the end.
        self._names = sorted(sizes, key=lambda name: (-sizes[name], name))
        self._folder, self._in_git, self._throttle = folder, in_git, throttle
        self._buffer = Buffer(_CHUNK_BYTES)
        self._cancelled = threading.Event()
        self.progress = Progress("hash", sum(sizes.values()))

    def run(self, threads: int) -> Generator[Observation, None, dict[str, Digests]]:
        """Return the digests by name. A file that could not be read has a finding instead."""
        digests: dict[str, Digests] = {}
        waiting = self._names[::-1]
        with ThreadPoolExecutor(threads) as pool:
            running: dict[Future[Digests], str] = {}
            try:
                while waiting or running:
                    while waiting and len(running) < threads:
                        name = waiting.pop()
                        running[pool.submit(self._hash, name)] = name
                    # Name the oldest running file: if one hangs, it is that one.
                    yield from self.progress.steps(next(iter(running.values())))
                    for done in wait(running, Progress.INTERVAL_SECONDS, FIRST_COMPLETED).done:
                        name = running.pop(done)
                        try:
                            digests[name] = done.result()
                        except FindingError as error:
                            yield error.finding
            finally:
                self._cancelled.set()
        return digests

    def _hash(self, name: str) -> Digests:
        with reading(self._folder / name, name) as source:
            with suppress(OSError):
                os.posix_fadvise(source.descriptor, 0, 0, os.POSIX_FADV_SEQUENTIAL)
            sha256 = hashlib.sha256()
            git = hashlib.sha1(b"blob %d\0" % source.size, usedforsecurity=False)
            in_git = name in self._in_git
            for start in range(0, source.size, _CHUNK_BYTES):
                if self._cancelled.is_set():
                    break
                data = self._buffer.view[: source.size - start]
                self._throttle.wait_for(len(data))
                source.fill(data, start)
                sha256.update(data)
                if in_git:
                    git.update(data)
                self.progress.add(len(data))
        return Digests(sha256.hexdigest(), git.hexdigest() if in_git else "")

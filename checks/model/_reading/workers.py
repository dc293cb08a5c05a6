"""Threads that work through a long sequence in order, in bounded memory."""

from __future__ import annotations

import mmap
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")
_HUGE_PAGE = 2 << 20


def map_in_order(
    work: Callable[[Job], Result], jobs: Iterable[Job], threads: int
) -> Generator[Result, None, None]:
    """Like `map`, on threads. `Executor.map` would queue every job and keep every result.

    Close the iterator before closing a file that the jobs read: that waits for running jobs.
    """
    pool = ThreadPoolExecutor(threads)
    pending: deque[Future[Result]] = deque()
    try:
        for job in jobs:
            pending.append(pool.submit(work, job))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


class Buffer(threading.local):
    """Page-aligned memory. Each thread gets its own."""

    def __init__(self, nbytes: int) -> None:
        memory = mmap.mmap(-1, nbytes + -nbytes % _HUGE_PAGE, mmap.MAP_PRIVATE)
        # Where the kernel grants huge pages, a scan is about a tenth faster.
        with suppress(OSError, AttributeError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        self.view = memoryview(memory)[:nbytes]

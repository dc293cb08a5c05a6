"""Turns the signals that end a command into a request to stop."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Iterator

from fleetcheck.coordinator.report.model import EXIT_CODES

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextlib.contextmanager
def stop_on(*numbers: signal.Signals) -> Iterator[threading.Event]:
    """The first signal sets the event. A second Ctrl-C exits at once; the guards clean up."""
    stop = threading.Event()

    def handle(number: int, frame: object) -> None:
        if stop.is_set() and number == signal.SIGINT:
            os._exit(EXIT_CODES["error"])
        stop.set()

    # Under nohup, SIGHUP must stay ignored.
    wanted = [n for n in numbers if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN]
    previous = {number: signal.signal(number, handle) for number in wanted}
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)

"""What the monitor serves, rendered ahead of time so that a scrape never waits."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace

from prometheus_client import CollectorRegistry, Gauge, generate_latest

from fleetcheck.coordinator.audit.run import failed
from fleetcheck.coordinator.outputs import html, metrics
from fleetcheck.coordinator.report.codes import Code
from fleetcheck.coordinator.report.model import Report

# A result expires after this many intervals (or rounds, if those take longer) without a new one.
_STALE_AFTER_ROUNDS = 3
_MIN_STALE_SECONDS = 180.0
_STALE = Code.RUN_STALE.finding(
    "the latest round is overdue, so the last results are withdrawn",
    hint="the monitor's log says what the round is waiting for",
)


@dataclass(frozen=True)
class Rendered:
    metrics: bytes
    json: bytes
    html: bytes

    @classmethod
    def of(cls, report: Report) -> Rendered:
        texts = (metrics.render(report), report.to_json(), html.render(report))
        return cls(*(text.encode("utf-8", "backslashreplace") for text in texts))


class Pages:
    """Written by the monitor's loop and read by the server's threads."""

    def __init__(self, every: float) -> None:
        self._every = every
        # Replaced as a whole, so a reader never mixes two rounds.
        self._latest: tuple[Rendered, Rendered, float] | None = None
        self._registry = CollectorRegistry()
        self._gauge("interval_seconds", "How often a round starts.").set(every)
        self._gauge("start_timestamp_seconds", "When the monitor started.").set(time.time())
        self.reload_success = self._gauge(
            "last_reload_success", "0 if the spec could not be reloaded, so an older one is in use."
        )
        self.reload_success.set(1)

    def _gauge(self, name: str, text: str) -> Gauge:
        return Gauge(f"fleetcheck_monitor_{name}", text, registry=self._registry)

    def publish(self, report: Report) -> None:
        withdrawn = failed(replace(report, groups=(), nodes=(), findings=()), _STALE)
        ttl = max(_STALE_AFTER_ROUNDS * max(self._every, report.seconds), _MIN_STALE_SECONDS)
        self._latest = Rendered.of(report), Rendered.of(withdrawn), time.monotonic() + ttl

    def current(self) -> Rendered | None:
        """None until the first round has ended."""
        if self._latest is None:
            return None
        fresh, withdrawn, expires = self._latest
        return fresh if time.monotonic() < expires else withdrawn

    def metrics(self) -> bytes:
        current = self.current()
        return generate_latest(self._registry) + (current.metrics if current else b"")

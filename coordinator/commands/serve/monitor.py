"""Runs rounds one after another until it is told to stop."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import replace

from fleetcheck.coordinator.audit.run import Target, audit, blank_report, failed
from fleetcheck.coordinator.commands.serve.memory import NodeMemory
from fleetcheck.coordinator.commands.serve.pages import Pages
from fleetcheck.coordinator.errors import UsageError
from fleetcheck.coordinator.log import log, log_lines
from fleetcheck.coordinator.outputs.progress import LogProgress
from fleetcheck.coordinator.plan import Plan
from fleetcheck.coordinator.report.codes import Code
from fleetcheck.coordinator.report.model import Report
from fleetcheck.coordinator.report.text import plain_text

_SLEEP_SECONDS = 0.05


class Monitor:
    def __init__(
        self, load: Callable[[], Plan], target: Target, every: float, remember: float
    ) -> None:
        self.pages = Pages(every)
        self.reload_wanted = False
        self._load, self._target, self._every = load, target, every
        self._plan = load()
        self._memory = NodeMemory(remember)
        self._logged: object = None

    def run(self, stop: threading.Event) -> None:
        while not stop.is_set():
            if self.reload_wanted:
                self._reload()
            due = time.monotonic() + self._every
            self.round(stop)
            # Not Event.wait: a signal handler must never wait for a lock held here.
            while not (stop.is_set() or self.reload_wanted) and time.monotonic() < due:
                time.sleep(min(_SLEEP_SECONDS, self._every))

    def round(self, stop: threading.Event) -> None:
        plan = replace(self._plan, remembered=self._memory.expected(time.monotonic()))
        try:
            report = audit(plan, self._target, LogProgress(show_failures=False), stop)
        except UsageError as error:
            hint = "correct the spec, then send SIGHUP"
            cause = Code.RUN_BAD_SPEC.finding(str(error), hint=hint)
            report = failed(blank_report(plan, self._target), cause)
        if not stop.is_set():
            self._memory.update(report, time.monotonic())
            self.pages.publish(report)
            self._log(report)

    def _reload(self) -> None:
        self.reload_wanted = False
        try:
            self._plan = self._load()
        except UsageError as error:
            log_lines(logging.ERROR, f"the new spec is invalid, so the old one stays:\n{error}")
            self.pages.reload_success.set(0)
        else:
            log.info("reloaded the spec")
            self.pages.reload_success.set(1)

    def _log(self, report: Report) -> None:
        """One line per round, and the findings only when they have changed."""
        state = [f.code for f in report.findings] + [
            (node.name, node.status, [(r.status, len(r.findings)) for r in node.results])
            for node in report.nodes
        ]
        text = plain_text(report)
        level = logging.INFO if report.passed else logging.WARNING
        log_lines(level, text if state != self._logged else text.splitlines()[0])
        self._logged = state

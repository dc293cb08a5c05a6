"""Sends a report to every output that was asked for."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from fleetcheck.checks.lib.text import printable
from fleetcheck.coordinator.errors import UsageError
from fleetcheck.coordinator.garbage import uncollected
from fleetcheck.coordinator.log import log
from fleetcheck.coordinator.outputs.files import STDOUT, require_writable, write_atomically
from fleetcheck.coordinator.outputs.pushgateway import Gateway, instance_of
from fleetcheck.coordinator.outputs.terminal import print_verdict
from fleetcheck.coordinator.report.model import EXIT_CODES, Report


def _prometheus(report: Report) -> str:
    from fleetcheck.coordinator.outputs.metrics import to_prometheus

    return to_prometheus(report)


def _junit(report: Report) -> str:
    from fleetcheck.coordinator.outputs.junit import to_junit

    return to_junit(report)


def _html(report: Report) -> str:
    from fleetcheck.coordinator.outputs.html import to_html

    return to_html(report)


def _passing_nodes(report: Report) -> str:
    return "".join(f"{printable(name)}\n" for name in report.passing_nodes)


FORMATS: dict[str, Callable[[Report], str]] = {
    "--json": Report.to_json,
    "--prom": _prometheus,
    "--junit": _junit,
    "--html": _html,
    "--passing-nodes": _passing_nodes,
}


class Delivery:
    def __init__(
        self,
        paths: Mapping[str, str | None],
        inputs: Iterable[Path | None] = (),
        push: str | None = None,
    ) -> None:
        """`paths` is by flag. Raises UsageError if one cannot be written, or is one of `inputs`."""
        self._paths = {flag: path for flag, path in paths.items() if path is not None}
        self._gateway = None if push is None else Gateway(push)
        taken = {os.path.realpath(path): "an input" for path in inputs if path}
        for flag, path in self._paths.items():
            require_writable(path)
            real = path if path == STDOUT else os.path.realpath(path)
            if real != os.devnull and taken.setdefault(real, flag) != flag:
                raise UsageError(f"{flag} {path}: that is already {taken[real]}")

    def deliver(self, report: Report) -> int:
        """Write all that can be written, and return the exit code."""
        failures = []
        for flag, path in self._paths.items():
            try:
                with uncollected():
                    write_atomically(path, FORMATS[flag](report))
            except OSError as error:
                failures.append(f"error: {flag} {path} was not written: {error.strerror}")
        if self._gateway:
            try:
                self._gateway.push(instance_of(report), _prometheus(report))
            except OSError as error:
                failures.append(f"error: --push did not deliver: {printable(str(error))}")
        # A reader that has gone, as after `| head -1`, changes nothing about the exit code.
        with contextlib.suppress(OSError):
            print_verdict(report, sys.stderr if STDOUT in self._paths.values() else sys.stdout)
        for failure in failures:
            log(failure)
        return EXIT_CODES["error"] if failures else report.exit_code

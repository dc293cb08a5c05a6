"""Every output. To add one, write its module and add a row; the commands then have its flag."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Literal, cast

from fleetcheck.coordinator.report.model import Report

# Raises OSError if the report was not delivered.
Sender = Callable[[Report], None]


@dataclass(frozen=True)
class Output:
    """The module of a FILE output has `render(report)`. That of a URL output has `sender(url)`."""

    name: str
    # In this package. It is imported on first use, to keep start-up quick.
    module: str
    help: str
    takes: Literal["FILE", "URL"] = "FILE"

    @property
    def flag(self) -> str:
        return f"--{self.name.replace('_', '-')}"

    def render(self, report: Report) -> str:
        return cast(str, import_module(f"{__package__}.{self.module}").render(report))

    def sender(self, url: str) -> Sender:
        """Raises UsageError if the URL is not valid."""
        return cast(Sender, import_module(f"{__package__}.{self.module}").sender(url))


OUTPUTS = (
    Output("json", "json", "The report."),
    Output("prom", "metrics", "Prometheus metrics."),
    Output("junit", "junit", "JUnit XML, for CI."),
    Output("html", "html", "One self-contained page."),
    Output(
        "passing_nodes",
        "passing_nodes",
        "The nodes that passed, one per line, even with a waived failure.",
    ),
    Output(
        "strict_nodes", "strict_nodes", "The nodes that passed with no failure waived or softened."
    ),
    Output("push", "pushgateway", "Send the metrics to this Prometheus Pushgateway.", "URL"),
)
FILE_OUTPUTS = tuple(output for output in OUTPUTS if output.takes == "FILE")

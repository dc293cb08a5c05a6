"""Prints the verdict, in colour on a terminal."""

from __future__ import annotations

from typing import TextIO

from fleetcheck.checks.lib.text import printable
from fleetcheck.coordinator.report.model import Report
from fleetcheck.coordinator.report.text import lines, plain_text


def print_verdict(report: Report, stream: TextIO) -> None:
    if not stream.isatty():
        print(plain_text(report), file=stream, flush=True)
        return
    from rich.console import Console
    from rich.text import Text

    console = Console(file=stream, soft_wrap=True)
    for line in lines(report):
        console.print(Text.assemble(*((printable(text), style) for text, style in line)))

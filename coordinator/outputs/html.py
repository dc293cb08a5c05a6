"""The report as one self-contained page."""

from __future__ import annotations

from html import escape

from fleetcheck.coordinator.outputs.terminal import plain_text
from fleetcheck.coordinator.report import Report


def to_html(report: Report) -> str:
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>fleetcheck</title>'
        f"<pre>{escape(plain_text(report))}</pre></html>\n"
    )

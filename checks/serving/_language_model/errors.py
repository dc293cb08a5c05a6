"""Puts what a library raised into a finding's message."""

from __future__ import annotations

from fleetcheck.checks.lib.formats.faults import shortened


def one_line(error: BaseException) -> str:
    return shortened(f"{type(error).__name__}: {' '.join(str(error).split())}", 400)

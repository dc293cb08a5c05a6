"""How a job returns its progress and outcome through its log, which Ray also writes to."""

from __future__ import annotations

import base64
import logging
import re
import zlib
from typing import Literal

Outcome = Literal["report", "usage-error", "blank"]


def to_line(outcome: Outcome, text: str) -> str:
    packed = base64.b64encode(zlib.compress(text.encode())).decode()
    return f"\nfleetcheck-{outcome}:{packed}:end\n"


def from_log(outcome: Outcome, log: str) -> bytes | None:
    """Text from nodes never starts a line of the log, so it cannot be mistaken for an outcome."""
    found = re.findall(rf"^fleetcheck-{outcome}:([A-Za-z0-9+/=]+):end$", log, re.MULTILINE)
    try:
        return zlib.decompress(base64.b64decode(found[-1])) if found else None
    except (ValueError, zlib.error):
        return None


def log_records(log: str) -> list[tuple[int, str]]:
    """The level and message of each complete line that fleetcheck's logger wrote."""
    found = re.findall(r"^\d[-\d:.T]+Z (DEBUG|INFO|WARNING|ERROR) +(.*)\n", log, re.MULTILINE)
    return [(getattr(logging, level), message) for level, message in found]

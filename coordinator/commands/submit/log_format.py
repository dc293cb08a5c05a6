"""How a job hands its outcome back through its log, among Ray's own lines."""

from __future__ import annotations

import base64
import re
import zlib
from typing import Literal

Outcome = Literal["report", "refusal"]


def to_line(outcome: Outcome, text: str) -> str:
    packed = base64.b64encode(zlib.compress(text.encode())).decode()
    return f"\nfleetcheck-{outcome}:{packed}:end\n"


def from_log(outcome: Outcome, log: str) -> bytes | None:
    """Text from nodes never starts a line of the log, so it cannot pass for an outcome."""
    found = re.findall(rf"^fleetcheck-{outcome}:([A-Za-z0-9+/=]+):end$", log, re.MULTILINE)
    try:
        return zlib.decompress(base64.b64decode(found[-1])) if found else None
    except (ValueError, zlib.error):
        return None

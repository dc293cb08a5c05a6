"""Messages that accompany a run."""

from __future__ import annotations

import contextlib
import sys
from typing import TextIO


def log(text: str, stream: TextIO | None = None) -> None:
    """Write to stderr. A closed pipe or a full disk there changes no verdict and ends no run."""
    with contextlib.suppress(OSError):
        print(text, file=stream or sys.stderr, flush=True)

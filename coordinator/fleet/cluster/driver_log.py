"""Saves the Ray driver's log after a run that ended in error."""

from __future__ import annotations

import contextlib
import os
import tempfile
from pathlib import Path

from fleetcheck.coordinator.log import log, redact

_PREFIX = "fleetcheck-driver-"
# A monitor whose cluster is down saves a log in every round.
MAX_LOGS = 10
_MAX_CHARACTERS = 1 << 20


def save_driver_log(source: Path) -> None:
    """Copy it to a file that only this user can read, log where that is, and remove old copies."""
    try:
        text = redact(source.read_text(encoding="utf-8", errors="replace"))
        descriptor, saved = tempfile.mkstemp(prefix=_PREFIX, suffix=".log")
        with open(descriptor, "w", encoding="utf-8") as file:
            file.write(text[-_MAX_CHARACTERS:])
    except OSError as error:
        log.warning("could not save the Ray driver's log: %s", error.strerror)
        return
    log.warning("the Ray driver's log is in %s", saved)
    # Another run may remove the same files at the same time.
    with contextlib.suppress(OSError):
        logs = Path(saved).parent.glob(f"{_PREFIX}*.log")
        own = [path for path in logs if path.lstat().st_uid == os.geteuid()]
        for old in sorted(own, key=lambda path: path.lstat().st_mtime_ns)[:-MAX_LOGS]:
            old.unlink()

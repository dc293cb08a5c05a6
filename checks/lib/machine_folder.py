"""The folder in which the runs on one machine find each other's files."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

LOCK_DIR_VARIABLE = "FLEETCHECK_LOCK_DIR"


def machine_folder() -> Path:
    # Not TMPDIR: every user of the machine has to find the same folder.
    usual = "/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir()
    folder = Path(os.environ.get(LOCK_DIR_VARIABLE) or usual)
    folder.mkdir(parents=True, exist_ok=True)
    return folder

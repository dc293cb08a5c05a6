"""The recent lines of this boot's kernel log."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from fleetcheck.checks.lib.kernel_log.source import KMSG, read_lines, save_journal
from fleetcheck.checks.lib.kernel_log.timestamps import parse_stamp

WINDOW_SECONDS = 7200
WINDOW = "in the last 2 hours"
# What /dev/kmsg, dmesg and the journal put before a message.
_PREFIX = re.compile(r"^(\d+,\d+,\d+,[^;]*;|\[[ \d.]+\] |.*? kernel: )")


def recent_messages(root: Path, scratch: Path, pattern: str) -> list[str] | None:
    """The messages that match, oldest first. None if the log cannot be read."""
    kmsg, journal = root / "dev/kmsg", scratch / "journal"
    with suppress(OSError):
        return list(_matching(kmsg, re.compile(pattern)))
    if kmsg == KMSG and save_journal(journal):
        return list(_matching(journal, re.compile(pattern)))
    return None


def _matching(path: Path, pattern: re.Pattern[str]) -> Iterator[str]:
    now, uptime = time.time(), time.monotonic()
    for line in filter(pattern.search, read_lines(path)):
        stamp = parse_stamp(line, now)
        if not stamp or (uptime if stamp.since_boot else now) - stamp.seconds <= WINDOW_SECONDS:
            yield _PREFIX.sub("", line)

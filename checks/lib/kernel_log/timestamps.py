"""Reads the time at the start of a kernel log line, as dmesg, syslog or journalctl writes it."""

from __future__ import annotations

import re
from datetime import datetime, timedelta, timezone
from typing import NamedTuple

_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_MONTH = f"(?P<name>{'|'.join(_MONTHS)})"
_CLOCK = r"(?P<hour>\d\d):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,]\d+)?)?"
# What `dmesg -r` and `dmesg -x` put first.
_PRIORITY = re.compile(r"<\d{1,3}>(?:1 )?|[a-z0-9]+ *:[a-z]+ *: ")
_DATES = [
    re.compile(pattern, re.ASCII)
    for pattern in (
        r"\[?(?:[A-Z][a-z]{2} )?(?P<year>\d{4})-(?P<month>\d\d)-(?P<day>\d\d)[T ]"
        + _CLOCK
        + r"(?P<zone>Z| UTC| GMT| ?[+-]\d\d(?::?\d\d)?)?",
        rf"\[[A-Z][a-z]{{2}} {_MONTH} +(?P<day>\d\d?) {_CLOCK} (?P<year>\d{{4}})",
        rf"\[?{_MONTH} *(?P<day>\d\d?) {_CLOCK}",
    )
]
# A pattern, the seconds in one of its units, and whether it counts from boot.
_NUMBERS = [
    (re.compile(pattern, re.ASCII), scale, since_boot)
    for pattern, scale, since_boot in (
        (r"\d+,\d+,(\d{1,19}),[^;]*;", 1e-6, True),
        (r"\[ *(\d{1,12}\.\d+)[\] ]", 1, True),
        (r' *"time": *(\d{1,12}\.\d+)', 1, True),
        (r"(\d{10}\.\d+) ", 1, False),
        (r'(?:\{.*")?__REALTIME_TIMESTAMP(?:" *: *"|=)(\d{1,19})', 1e-6, False),
    )
]


class Stamp(NamedTuple):
    seconds: float
    # Otherwise since 1970.
    since_boot: bool


def parse_stamp(line: str, now: float) -> Stamp | None:
    """A date without a zone is local time. A date without a year is the most recent such date."""
    if priority := _PRIORITY.match(line):
        line = line[priority.end() :]
    for pattern, scale, since_boot in _NUMBERS:
        if number := pattern.match(line):
            return Stamp(float(number[1]) * scale, since_boot)
    for pattern in _DATES:
        if date := pattern.match(line):
            return _date_stamp(date.groupdict(), now)
    return None


def _date_stamp(parts: dict[str, str], now: float) -> Stamp | None:
    month = _MONTHS.index(parts["name"]) + 1 if "name" in parts else int(parts["month"])
    day, hour, minute, second = (
        int(parts[key] or 0) for key in ("day", "hour", "minute", "second")
    )
    this_year = datetime.fromtimestamp(now).year
    # 29 February can be four years back, and a log from another time zone can be a day ahead.
    years = [int(parts["year"])] if "year" in parts else range(this_year + 1, this_year - 5, -1)
    for year in years:
        try:
            zone = _zone(parts.get("zone"))
            seconds = datetime(year, month, day, hour, minute, second, tzinfo=zone).timestamp()
        except (ValueError, OverflowError):
            continue
        if "year" in parts or seconds <= now + 86400:
            return Stamp(seconds, since_boot=False)
    return None


def _zone(written: str | None) -> timezone | None:
    if not written:
        return None
    digits = re.sub(r"\D", "", written).ljust(4, "0")
    offset = timedelta(hours=int(digits[:2]), minutes=int(digits[2:]))
    return timezone(-offset if "-" in written else offset)

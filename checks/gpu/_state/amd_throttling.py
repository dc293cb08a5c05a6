"""Reads why an AMD GPU is throttled, from the binary table `gpu_metrics`."""

from __future__ import annotations

import struct
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fleetcheck.checks.lib.hardware.sysfs import read_bytes


class Throttling(NamedTuple):
    # The board, or its power supply, asks for the lowest clocks (PROCHOT).
    forced: bool
    heat: bool


# Version 1.3 (MI100, MI200, Radeon) has status bits: the hotspot's temperature, then the bits.
_STATUS = struct.Struct("<6xH104xQ")
_HEAT_BITS = (1 << 46) - (1 << 32)
_HOTSPOT_BIT = 1 << 36
_PROCHOT_BIT = 1 << 47
_UNSET = (1 << 64) - 1
# Many Radeons always set the hotspot's bit, even when idle.
_MIN_HOTSPOT_CELSIUS = 100
# Versions 1.6 to 1.8 (MI300) count ticks: all, PROCHOT, power cap (skipped), chip, regulator, HBM.
_TICKS: dict[tuple[int, ...], struct.Struct] = {
    (1, 6): struct.Struct("<32xII4xIII"),
    (1, 7): struct.Struct("<40xII4xIII"),
    (1, 8): struct.Struct("<40xII4xIII"),
}
# Version 1.9 lists the same counters by id. Each entry is a 64-bit tag, and then its values.
_TAGGED_VERSION, _FIRST_TAG = (1, 9), 8
_TAG = struct.Struct("<Q")
_TICK_IDS = (9, 10, 12, 13, 14)
_SAMPLE_SECONDS = 0.1
_MIN_THROTTLED_SHARE = 0.1


def read_throttling(device: Path) -> Throttling | None:
    """None if the GPU has no table, or one whose version does not say."""
    file = device / "gpu_metrics"
    table = read_bytes(file)
    # A table can be cut short if the GPU is reset during the read.
    with suppress(struct.error):
        if tuple(table[2:4]) == (1, 3):
            return _from_status(*_STATUS.unpack_from(table))
        return _from_ticks(file, _ticks(table))
    return None


def _from_status(hotspot: int, bits: int) -> Throttling | None:
    if bits == _UNSET:
        return None
    if hotspot < _MIN_HOTSPOT_CELSIUS:
        bits &= ~_HOTSPOT_BIT
    return Throttling(forced=bool(bits & _PROCHOT_BIT), heat=bool(bits & _HEAT_BITS))


def _ticks(table: bytes) -> tuple[int, ...]:
    """Empty if the table has none."""
    if (version := tuple(table[2:4])) != _TAGGED_VERSION:
        return _TICKS[version].unpack_from(table) if version in _TICKS else ()
    values: dict[int, int] = {}
    offset = _FIRST_TAG
    while not values.keys() >= set(_TICK_IDS):
        (tag,) = _TAG.unpack_from(table, offset)
        # The types are numbered from u8, s8, u16 to s64.
        width, name, count = 1 << (tag >> 21 & 0b11), tag >> 10 & 0x3FF, tag & 0x3FF
        offset += _TAG.size
        values[name] = int.from_bytes(table[offset : offset + width], "little")
        offset += width * count
    return tuple(values[name] for name in _TICK_IDS)


def _from_ticks(file: Path, before: tuple[int, ...]) -> Throttling | None:
    if not before:
        return None
    if not any(before[1:]):
        return Throttling(forced=False, heat=False)
    time.sleep(_SAMPLE_SECONDS)
    if not (after := _ticks(read_bytes(file))):
        return None
    ticks, forced, *heat = (new - old for old, new in zip(before, after, strict=True))
    allowed = max(ticks, 0) * _MIN_THROTTLED_SHARE
    # Some firmware counts every tick since boot as hot, for both the chip and its memory.
    if before[0] == before[2] == before[4]:
        return Throttling(forced=True, heat=False) if forced > allowed else None
    return Throttling(forced=forced > allowed, heat=max(heat) > allowed)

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
_SAMPLE_SECONDS = 0.1
_MIN_THROTTLED_SHARE = 0.1


def read_throttling(device: Path) -> Throttling | None:
    """None if the GPU has no table, or one whose version does not say."""
    file = device / "gpu_metrics"
    table = read_bytes(file)
    version = tuple(table[2:4])
    # A table can be cut short if the GPU is reset during the read.
    with suppress(struct.error):
        if version == (1, 3):
            return _from_status(*_STATUS.unpack_from(table))
        if layout := _TICKS.get(version):
            return _from_ticks(file, layout, layout.unpack_from(table))
    return None


def _from_status(hotspot: int, bits: int) -> Throttling | None:
    if bits == _UNSET:
        return None
    if hotspot < _MIN_HOTSPOT_CELSIUS:
        bits &= ~_HOTSPOT_BIT
    return Throttling(forced=bool(bits & _PROCHOT_BIT), heat=bool(bits & _HEAT_BITS))


def _from_ticks(file: Path, layout: struct.Struct, before: tuple[int, ...]) -> Throttling:
    if not any(before[1:]):
        return Throttling(forced=False, heat=False)
    time.sleep(_SAMPLE_SECONDS)
    after = layout.unpack_from(read_bytes(file))
    ticks, forced, *heat = (new - old for old, new in zip(before, after, strict=True))
    allowed = max(ticks, 0) * _MIN_THROTTLED_SHARE
    return Throttling(forced=forced > allowed, heat=max(heat) > allowed)

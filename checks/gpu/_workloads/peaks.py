"""What each GPU architecture can do in one clock, and the shares of it that are too low.

docs/gpus.md gives the sources.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import NamedTuple

from fleetcheck.checks.observations import Severity

# A figure above this share of its peak shows that the peak is wrong. Clocks are only sampled.
MAX_PLAUSIBLE = 1.15


class Floors(NamedTuple):
    """Shares of a peak. Below the first a figure warns, and below the second it fails."""

    warn: float = 0.0
    fail: float = 0.0

    def severity(self, share: float) -> Severity | None:
        return "fail" if share < self.fail else "warn" if share < self.warn else None


_NO_FLOORS = Floors()


@dataclass(frozen=True)
class Limits:
    """What is too slow for an architecture. Half the speed of a healthy card at least warns."""

    # The better of fp16 and bf16, against the peak at the clock under load.
    products: Floors = _NO_FLOORS
    memory: Floors = _NO_FLOORS
    # The share of its highest clock below which a card warns, even if its power limit is the cause.
    capped_clock: float = 0.0
    # An older library runs at a higher clock and a lower efficiency. So a card that reaches this
    # share of the peak at its highest clock is not slow.
    enough: float = 1.0
    # Its other types have no hardware on some cards, or no tuned kernels.
    only_fp16: bool = False


@dataclass(frozen=True)
class Architecture:
    """Dense operations of one SM or compute unit in one clock. 0 means absent or not known.

    A multiply-add counts as two, and floating-point products are summed in fp32, as torch does.
    """

    fp32: int
    tf32: int
    # fp16 and bf16.
    half: int
    fp8: int
    int8: int
    fp4: int
    limits: Limits
    # Bits on each line of the memory bus, in one tick of the clock that the driver reports.
    transfers: int = 2
    # The types that many of its cards, such as all GeForce, multiply at half of this rate.
    halved: tuple[str, ...] = ()


_NVIDIA_FLOORS, _AMD_FLOORS = Floors(0.55, 0.25), Floors(0.45, 0.15)
_SERVER = Limits(_NVIDIA_FLOORS, _NVIDIA_FLOORS, 0.55)
# Hopper and later lose a third of their clock, or more, to their power limit.
_HOT_SERVER = replace(_SERVER, capped_clock=0.45)
_UNCONFIRMED = Limits(Floors(_NVIDIA_FLOORS.warn), Floors(_NVIDIA_FLOORS.warn), 0.45)
# These chips are also in 70 W cards, which run at a quarter to a third of their highest clock.
_MIXED = replace(_SERVER, capped_clock=0.22)
_MI200 = Limits(_AMD_FLOORS, _AMD_FLOORS, 0.55)
_MI300 = Limits(Floors(0.55, 0.15), _AMD_FLOORS, 0.4, enough=0.33)
_MI350 = Limits(Floors(0.55), Floors(0.45), 0.4, enough=0.36)
_RADEON = Limits(Floors(0.45), Floors(0.45), 0.55, only_fp16=True)
_RADEON_4 = replace(_RADEON, products=Floors(0.35))
_HALVED = ("tf32", "fp16", "bf16", "fp8", "int8")
_ARCHITECTURES = {
    "sm_70": Architecture(128, 0, 1024, 0, 0, 0, _SERVER),
    "sm_75": Architecture(128, 0, 1024, 0, 2048, 0, _MIXED, halved=_HALVED),
    "sm_80": Architecture(128, 1024, 2048, 0, 4096, 0, _SERVER),
    "sm_86": Architecture(256, 512, 1024, 0, 2048, 0, _MIXED, halved=_HALVED),
    "sm_89": Architecture(256, 512, 1024, 2048, 2048, 0, _MIXED, halved=_HALVED),
    "sm_90": Architecture(256, 2048, 4096, 8192, 8192, 0, _HOT_SERVER),
    "sm_100": Architecture(256, 4096, 8192, 16384, 16384, 32768, _HOT_SERVER),
    "sm_103": Architecture(256, 4096, 8192, 16384, 0, 49152, _UNCONFIRMED),
    "sm_120": Architecture(256, 512, 1024, 2048, 2048, 4096, _MIXED, halved=_HALVED),
    "gfx90a": Architecture(256, 0, 1024, 0, 1024, 0, _MI200),
    "gfx942": Architecture(256, 1024, 2048, 4096, 4096, 0, _MI300, transfers=4),
    "gfx950": Architecture(256, 0, 4096, 8192, 8192, 16384, _MI350, transfers=4),
    # On RDNA, HIP counts a pair of compute units as one. APUs have no bus of their own.
    "gfx103[0-24]": Architecture(256, 0, 512, 0, 0, 0, _RADEON, transfers=16),
    "gfx110[0-2]": Architecture(512, 0, 1024, 0, 1024, 0, _RADEON, transfers=16),
    "gfx120.": Architecture(512, 0, 2048, 4096, 4096, 0, _RADEON_4, transfers=16),
    "gfx10[13].": Architecture(256, 0, 512, 0, 0, 0, Limits(), transfers=0),
    "gfx1103": Architecture(512, 0, 1024, 0, 1024, 0, Limits(), transfers=0),
}
# Of the architectures with two rates, the cards that have the full one.
_FULL_RATE = re.compile(r"\b(T4|A10|A40|L4|L40S|RTX A\d+|RTX \d+( SFF)? Ada|RTX PRO)\b")
# Their tensor cores are cut down or absent, or the driver does not know their name.
_CUT_DOWN = re.compile(r"\b(H20[A-Z]?|CMP|GTX|MX\d+|T\d{3,4}|5090 ?D|6000 ?D|Graphics Device)\b")


def architecture_of(arch: str | None) -> Architecture | None:
    return next((row for key, row in _ARCHITECTURES.items() if re.fullmatch(key, arch or "")), None)


def operations_per_clock(arch: str | None, name: str, dtype: str) -> tuple[int, ...]:
    """The rates that one unit of this card may have, lowest first. Empty if none is known."""
    row = architecture_of(arch)
    if row is None or _CUT_DOWN.search(name):
        return ()
    rate = getattr(row, "half" if dtype in ("fp16", "bf16") else dtype)
    full = dtype not in row.halved or _FULL_RATE.search(name)
    if full or (dtype == "int8" and "GeForce" in name):
        return (rate,) if rate else ()
    return (rate // 2, rate) if rate else ()

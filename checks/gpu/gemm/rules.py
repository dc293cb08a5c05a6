"""Judges the speed of a card's products against its own peak. All pure."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fleetcheck.checks.gpu._state.clocks import Clocks
from fleetcheck.checks.gpu._workloads.dtypes import Dtype
from fleetcheck.checks.gpu._workloads.peaks import operations_per_clock
from fleetcheck.checks.gpu._workloads.speed_rules import (
    SLOW_HINT,
    Card,
    efficiency,
    judge_core_clock,
    judge_power_limit,
    no_verdict,
    why_no_verdict,
)
from fleetcheck.checks.observations import Finding, Observation
from fleetcheck.checks.units import Unit, show

# Every library is tuned for these.
_MAIN_TYPES = ("fp16", "bf16")
# Healthy cards reach less in these, so they only warn, and at half the share. int8 and fp4 get
# no verdict: torch runs them on old, slow kernels on some new cards.
_OTHER_TYPES = ("fp32", "tf32", "fp8")
# Launches and unfilled tiles can explain a low speed, unless the product would take this long
# even at the peak, or really took as long as the second.
_LONG_AT_PEAK_SECONDS, _LONG_SECONDS = 200e-6, 10e-3


@dataclass(frozen=True)
class Timing:
    dtype: Dtype
    size: int
    seconds: float
    clocks: Clocks

    @property
    def speed(self) -> float:
        return 2 * self.size**3 / self.seconds


def judge_speeds(card: Card, timings: Sequence[Timing]) -> Iterator[Observation]:
    shares: dict[Timing, float] = {}
    reasons = []
    for timing in timings:
        rates = operations_per_clock(card.arch, card.device.hardware, timing.dtype)
        share = efficiency(timing.speed, [card.units * timing.clocks.core * r for r in rates])
        if share:
            yield card.device.measurement("efficiency", share, Unit.RATIO, dtype=timing.dtype)
        at_peak = timing.seconds * (share or 0)
        is_large = at_peak >= _LONG_AT_PEAK_SECONDS or timing.seconds >= _LONG_SECONDS
        if why := why_no_verdict(card, timing.clocks.core, has_peak=bool(share), is_large=is_large):
            reasons.append(why)
        elif share and timing.dtype in _MAIN_TYPES + _OTHER_TYPES:
            shares[timing] = share
    if shares:
        yield from _judge_shares(card, shares)
    else:
        yield no_verdict(card, reasons[0] if reasons else "int8 and fp4 are not judged")
    yield from judge_core_clock(card, max((t.clocks for t in timings), key=lambda c: c.core))
    yield from judge_power_limit(card)


def _judge_shares(card: Card, shares: dict[Timing, float]) -> Iterator[Finding]:
    floors = {t: card.floors.warn / (1 if t.dtype in _MAIN_TYPES else 2) for t in shares}
    low = [
        f"{timing.dtype} runs at {show(timing.speed, Unit.FLOPS)}, {share:.0%} of its peak at "
        f"{show(timing.clocks.core, Unit.HERTZ)}, expected at least {floors[timing]:.0%}"
        for timing, share in shares.items()
        if share < floors[timing]
    ]
    # A slow GPU is slow in both main types. If only one is, the library is the likely cause.
    main = [share for timing, share in shares.items() if timing.dtype in _MAIN_TYPES]
    severity = card.floors.severity(max(main)) if main else None
    if low:
        yield Finding(
            "gemm.slow",
            severity=severity or "warn",
            subject=card.device.subject,
            message="; ".join(low),
            hint=SLOW_HINT if severity else "the BLAS library may be too old for this GPU",
            action=None if severity else "fix_software",
        )

"""What a GPU's readings mean. Pure: readings in, findings out."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from fleetcheck.checks.gpu._state.health import HARDWARE_SLOWDOWNS, IDLE, SOFTWARE_THERMAL, Health
from fleetcheck.checks.lib.hardware.gpu import Gpu
from fleetcheck.checks.lib.text import counted
from fleetcheck.checks.observations import Finding, Severity

HEALTH_CODES = {
    "gpu_health.ecc": "Uncorrectable errors since the last reset, or SRAM past its error limit.",
    "gpu_health.repair_pending": "A bad row or page is taken out of use at the next reset.",
    "gpu_health.repair_failed": "A bad row or page could not be taken out of use.",
    "gpu_health.retired_pages": "Nearly all the pages that can be retired have been.",
    "gpu_health.recovery_action": "The driver asks for a reset, a drain or a reboot.",
    "gpu_health.slowdown": "Heat or the power supply holds the clocks down.",
    "gpu_health.temperature": "A sensor has reached the card's own limit.",
    "gpu_health.pcie_replays": "The PCIe link keeps having to send packets again.",
    "gpu_health.nvlink": "Some NVLinks are down.",
    "gpu_health.fabric": "The GPU has not joined its NVSwitch fabric.",
}

_RECOVERY_ACTIONS = {
    1: "a GPU reset",
    2: "a reboot of the node",
    3: "a drain of its peer-to-peer traffic",
    4: "a drain and a reset",
    5: "a recovery of its IMEX domain",
    6: "a reset of its bus",
    7: "a reboot of the system",
}
# An NVIDIA GPU can retire 64 pages.
_MOST_RETIRED_PAGES = 60
# Healthy links replay a few packets as they train.
_REPLAYS_ALLOWED = 1000
_REPLAYS_A_MINUTE = 8
# The models whose NVLinks are built into the board that holds them.
_ON_A_BASEBOARD = re.compile(r"SXM|H100 \d+GB HBM3|\b(H20|H200|H800|G?B[23]00)$")
# The bridges of an H100 PCIe or NVL reach only so many of its 18 links.
_BRIDGED_LINKS = 12
_COOLING = "check the fans, the airflow and the inlet temperature"
_RESET = "drain the node, then reset the GPU or reboot"


def _finding(gpu: Gpu, code: str, severity: Severity, message: str, hint: str) -> Finding:
    return Finding(
        f"gpu_health.{code}", severity=severity, subject=gpu.subject, message=message, hint=hint
    )


def judge_memory(gpu: Gpu, health: Health) -> Iterator[Finding]:
    if health.uncorrected:
        blocks = f" in {', '.join(health.failed_blocks)}" if health.failed_blocks else ""
        errors = counted(health.uncorrected, "uncorrectable error")
        message = f"{errors}{blocks} since the last reset, expected none"
        yield _finding(gpu, "ecc", "fail", message, f"{_RESET}; replace it if they return")
    if health.sram_worn:
        message = "its SRAM has had more uncorrectable errors than NVIDIA allows"
        yield _finding(gpu, "ecc", "fail", message, "replace the GPU")
    if health.repair_failed:
        message = "bad memory should have been remapped or retired, but that failed"
        yield _finding(gpu, "repair_failed", "fail", message, "replace the GPU")
    elif health.repair_pending:
        message = "bad memory is fenced off, but waits for a reset to be remapped or retired"
        yield _finding(gpu, "repair_pending", "warn", message, f"when convenient, {_RESET}")
    if gpu.vendor == "nvidia" and (health.retired_pages or 0) >= _MOST_RETIRED_PAGES:
        message = f"{health.retired_pages} pages are retired, expected under {_MOST_RETIRED_PAGES}"
        yield _finding(gpu, "retired_pages", "fail", message, "replace the GPU")


def judge_recovery(gpu: Gpu, health: Health) -> Iterator[Finding]:
    if action := health.recovery_action:
        asked = _RECOVERY_ACTIONS.get(action, f"recovery action {action}")
        hint = "drain the node and do so; the kernel log has the cause"
        yield _finding(gpu, "recovery_action", "fail", f"the driver asks for {asked}", hint)


def hardware_slowdown(reasons: int) -> str:
    """Name the hardware's reasons for slowing down. The power cap is none: healthy cards hit it."""
    return ", ".join(name for bit, name in HARDWARE_SLOWDOWNS.items() if reasons & bit)


def thermal_slowdown(reasons: int) -> bool:
    """Whether the driver holds a working GPU back for heat. Some idle cards set the bit too."""
    return bool(reasons & SOFTWARE_THERMAL and not reasons & IDLE)


def judge_slowdown(gpu: Gpu, reasons: int) -> Iterator[Finding]:
    if causes := hardware_slowdown(reasons):
        message = f"should run at full clocks, but the hardware holds them down: {causes}"
        yield _finding(gpu, "slowdown", "fail", message, f"{_COOLING}, and the power supplies")
    elif thermal_slowdown(reasons):
        message = "should run at full clocks, but the driver holds them down for heat"
        yield _finding(gpu, "slowdown", "warn", message, _COOLING)


def judge_temperature(gpu: Gpu, health: Health) -> Iterator[Finding]:
    hot = [s for s in health.sensors if s.limit is not None and s.celsius >= s.limit]
    for sensor in hot:
        # AMD's cards boost until they sit exactly at the limit.
        by_design = gpu.vendor == "amd" and sensor.celsius == sensor.limit
        message = (
            f"sensor {sensor.name} reads {sensor.celsius:g} C, its limit is {sensor.limit:g} C"
        )
        yield _finding(gpu, "temperature", "warn" if by_design else "fail", message, _COOLING)
    if not hot and health.margin is not None and health.margin < 0:
        message = f"is {-health.margin} C above its highest operating temperature"
        yield _finding(gpu, "temperature", "warn", message, _COOLING)


def judge_replays(gpu: Gpu, health: Health, uptime: float) -> Iterator[Finding]:
    """The counter never falls, so it is held against the uptime: an old burst ages out."""
    allowed = max(_REPLAYS_ALLOWED, round(_REPLAYS_A_MINUTE * uptime / 60))
    if (health.pcie_replays or 0) > allowed:
        message = f"{health.pcie_replays:,} PCIe replays, expected at most {allowed:,} since boot"
        hint = "run `transfer` to see whether they go on; if so, reseat the card and its riser"
        yield _finding(gpu, "pcie_replays", "warn", message, hint)


def judge_nvlink(gpu: Gpu, health: Health, like: Sequence[int]) -> Iterator[Finding]:
    """`like` has the links that are up on each of the node's GPUs of this model, this one too."""
    up, most_up = sum(health.nvlinks.values()), max(like)
    down = ", ".join(str(link) for link, is_up in health.nvlinks.items() if not is_up)
    # A card may lack a bridge; a guest that has one GPU of a baseboard gets none of its links.
    wired = len(like) > 1 and bool(_ON_A_BASEBOARD.search(gpu.name))
    complete = up == most_up and (not down or (up == _BRIDGED_LINKS and _is_hopper_card(gpu)))
    # MIG turns NVLink off.
    if complete or gpu.mig or not (wired or (most_up and health.nvlinks)):
        return
    message = "none of its NVLinks is up"
    if up:
        message = f"{up} of {len(health.nvlinks)} NVLinks are up" + (down and f" (down: {down})")
    if up < most_up:
        message += f"; a like GPU here has {most_up}"
    hint = f"unless it is wired that way, {_RESET}, and check the bridges or the baseboard"
    yield _finding(
        gpu, "nvlink", "fail" if up < most_up and (up or wired) else "warn", message, hint
    )


def _is_hopper_card(gpu: Gpu) -> bool:
    return gpu.arch == "sm_90" and not _ON_A_BASEBOARD.search(gpu.name)


def judge_fabric(gpu: Gpu, health: Health) -> Iterator[Finding]:
    hint = "check that nvidia-fabricmanager runs, in the driver's version"
    if health.fabric_error:
        message = (
            f"should have joined the NVSwitch fabric, but got NVML error {health.fabric_error}"
        )
        yield _finding(gpu, "fabric", "fail", message, hint)
    elif health.fabric_pending:
        yield _finding(gpu, "fabric", "warn", "has yet to join the NVSwitch fabric", hint)

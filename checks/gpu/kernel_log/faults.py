"""Tells what a kernel log line says of a GPU, and how grave that is."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Literal

from fleetcheck.checks.lib.hardware.pci import parse_address

Gravity = Literal["fail", "warn", "ignore"]

FAULT_CODES = {
    "kernel_log.xid": "The NVIDIA driver reported an Xid, or an NVSwitch an SXid.",
    "kernel_log.fallen_off_bus": "A GPU stopped answering on the PCI bus.",
    "kernel_log.init_failed": "The driver could not start a GPU.",
    "kernel_log.amdgpu_timeout": "A ring or a queue of an AMD GPU stopped responding.",
    "kernel_log.amdgpu_reset": "An AMD GPU was reset, lost its memory or is wedged.",
    "kernel_log.amdgpu_uncorrectable": "An AMD GPU had an uncorrectable hardware error.",
    "kernel_log.amdgpu_page_fault": "A program made an AMD GPU touch memory that is not its own.",
}

_RESET = "drain the node, then reset the GPU or reboot; have the GPU checked if this returns"
_POWER_CYCLE = "power-cycle the node; check the card's seating, power cables and cooling"
_PROGRAM = "a program usually causes this; suspect the GPU if different programs do"

_XIDS_NEEDING_RESET = {
    46: "the GPU stopped processing",
    48: "double-bit ECC error",
    62: "internal micro-controller halt",
    64: "remapping or retiring memory failed",
    74: "NVLink error",
    95: "uncontained memory error",
    109: "context switch timeout",
    110: "security fault",
    119: "GSP firmware timeout",
    120: "GSP firmware error",
    136: "link training failed",
    140: "unrecovered ECC error",
    143: "initialization error",
    155: "NVLink software error",
    156: "resource retirement",
    158: "fatal timeout",
}
_XIDS_OF_PROGRAMS = {
    13: "graphics engine exception",
    31: "memory page fault",
    43: "a program's work was stopped",
    45: "cleanup after an earlier error or a killed program",
    68: "video decoder exception",
    94: "contained memory error",
}
_XIDS_INFORMATIONAL = {63: "memory was remapped or retired", 92: "many corrected ECC errors"}
_XIDS_OF_NVLINK = range(144, 151)
_XID_FALLEN_OFF = 79
_XID_RECOVERY_ACTION = 154

# Nearly every line fails this, and is looked at no further.
SUSPECT = re.compile(r"NVRM|Xid|amdgpu|kfd|VRAM is lost|fallen off the bus")
_ADDRESS = re.compile(r"\b[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}(?:\.[0-7])?\b")
_XID = re.compile(r"\b(S?)Xid \([^)]{0,40}\): ([0-9]{1,5})\b")
_NONFATAL = re.compile(r"\bnon-?fatal\b", re.IGNORECASE)
_FATAL = re.compile(r"\bfatal\b", re.IGNORECASE)
_AMDGPU = re.compile(r"amdgpu|kfd|VRAM is lost")
# The first that matches counts: pattern, code, gravity, what happened, hint.
_AMDGPU_LINES: tuple[tuple[str, str, Gravity, str, str], ...] = (
    (r"device lost from bus", "fallen_off_bus", "fail", "fell off the bus", _POWER_CYCLE),
    (r"Fatal error during GPU init", "init_failed", "fail", "did not start", _POWER_CYCLE),
    (r"timeout, but soft recovered", "amdgpu_timeout", "warn", "a job was cancelled", _PROGRAM),
    (r"\bring \S+ timeout", "amdgpu_timeout", "fail", "ring timeout", _RESET),
    (
        r"(?i)failed to evict (process )?queue|preemption (failed|time ?out)|MES failed to respond",
        *("amdgpu_timeout", "fail", "its queues did not respond", _RESET),
    ),
    (
        r"GPU reset(\(\d+\))? (begin|failed|succeeded)"
        r"|GPU Recovery Failed|device wedged|VRAM is lost",
        *("amdgpu_reset", "fail", "GPU reset", _RESET),
    ),
    (
        r"(?<![0-9])[1-9][0-9]* (new )?uncorrectable hardware error"
        r"|uncorrectable hardware error ?\(",
        *("amdgpu_uncorrectable", "fail", "uncorrectable hardware error", _RESET),
    ),
    (r"\] (no-retry |retry )?page fault", "amdgpu_page_fault", "warn", "page fault", _PROGRAM),
)


@dataclass(frozen=True)
class Fault:
    """One sort of trouble on one device. Lines that repeat it give an equal value."""

    code: str
    gravity: Gravity
    # "" if the line names no device.
    address: str
    what: str
    hint: str
    xid: int | None = None


def address_in(line: str) -> str:
    found = _ADDRESS.search(line)
    return parse_address(found[0]) if found else ""


def classify(line: str) -> Fault | None:
    address = address_in(line)
    if xid := _XID.search(line):
        judge = _switch_xid if xid[1] else _gpu_xid
        return judge(int(xid[2]), line[xid.end() :], address)
    if "fallen off the bus" in line:
        return Fault("kernel_log.fallen_off_bus", "fail", address, "fell off the bus", _POWER_CYCLE)
    if "NVRM" in line and "RmInitAdapter failed" in line:
        return Fault("kernel_log.init_failed", "fail", address, "did not start", _POWER_CYCLE)
    if _AMDGPU.search(line):
        for pattern, code, gravity, what, hint in _AMDGPU_LINES:
            if re.search(pattern, line):
                return Fault(f"kernel_log.{code}", gravity, address, what, hint)
    return None


def _gpu_xid(xid: int, detail: str, address: str) -> Fault:
    def fault(gravity: Gravity, what: str, hint: str = _RESET, code: str = "xid") -> Fault:
        return Fault(f"kernel_log.{code}", gravity, address, f"Xid {xid} ({what})", hint, xid)

    if xid == _XID_FALLEN_OFF:
        return fault("fail", "fell off the bus", _POWER_CYCLE, "fallen_off_bus")
    if xid in _XIDS_NEEDING_RESET:
        return fault("fail", _XIDS_NEEDING_RESET[xid])
    if xid in _XIDS_OF_PROGRAMS:
        return fault("warn", _XIDS_OF_PROGRAMS[xid], _PROGRAM)
    if xid in _XIDS_INFORMATIONAL:
        return fault("ignore", _XIDS_INFORMATIONAL[xid], "`gpu_health` has the memory's state")
    if xid in _XIDS_OF_NVLINK and _NONFATAL.search(detail):
        return fault("warn", "non-fatal NVLink error", "have the link checked if this goes on")
    if xid in _XIDS_OF_NVLINK:
        return fault("fail", "fatal NVLink error")
    if xid == _XID_RECOVERY_ACTION:
        cleared = re.search(r"\bto 0x0\b", detail)
        return fault("ignore", "recovered") if cleared else fault("fail", "recovery needed")
    return fault("warn", "not classified", "look it up in NVIDIA's Xid catalog")


def _switch_xid(sxid: int, detail: str, address: str) -> Fault | None:
    # The lines that follow an SXid repeat its number, with register dumps.
    if "Severity" in detail or not _FATAL.search(detail.lower().replace("nonfatal", "fatal")):
        return None
    gravity: Gravity = "warn" if _NONFATAL.search(detail) else "fail"
    hint = "drain the node and reset its GPUs and NVSwitches if it is fatal or goes on"
    return Fault("kernel_log.xid", gravity, address, f"NVSwitch SXid {sxid}", hint)

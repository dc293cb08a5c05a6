"""Recognizes a GPU fault in a line of the kernel log, and gives its severity."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Final, Literal

from fleetcheck.checks.base import CodeInfo
from fleetcheck.checks.lib.hardware.pci import parse_address

FaultSeverity = Literal["fail", "warn", "ignore"]

FAULT_CODES = {
    "kernel_log.xid": CodeInfo(
        "The NVIDIA driver reported an Xid, or an NVSwitch an SXid.", "reset_gpu"
    ),
    "kernel_log.fallen_off_bus": CodeInfo("A GPU stopped answering on the PCI bus.", "reboot"),
    "kernel_log.init_failed": CodeInfo("The driver could not start a GPU.", "reboot"),
    "kernel_log.amdgpu_timeout": CodeInfo(
        "A ring or a queue of an AMD GPU stopped responding.", "reset_gpu"
    ),
    "kernel_log.amdgpu_reset": CodeInfo(
        "An AMD GPU was reset, lost its memory or is wedged.", "reset_gpu"
    ),
    "kernel_log.amdgpu_uncorrectable": CodeInfo(
        "An AMD GPU had an uncorrectable hardware error.", "inspect_hardware"
    ),
    "kernel_log.amdgpu_page_fault": CodeInfo(
        "A program made an AMD GPU access invalid memory.", "none"
    ),
}

_RESET_HINT = "drain the node, then reset the GPU or reboot; have the GPU checked if this returns"
_POWER_CYCLE_HINT = "power-cycle the node; check the card's seating, power cables and cooling"
_PROGRAM_HINT = "a program usually causes this; suspect the GPU if different programs do"

_RESET_XIDS = {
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
_PROGRAM_XIDS = {
    13: "graphics engine exception",
    31: "memory page fault",
    43: "a program's work was stopped",
    45: "cleanup after an earlier error or a killed program",
    68: "video decoder exception",
    94: "contained memory error",
}
_INFO_XIDS = {63: "memory was remapped or retired", 92: "many corrected ECC errors"}
_NVLINK_XIDS = range(144, 151)
_XID_FALLEN_OFF = 79
_XID_RECOVERY_ACTION = 154

# A fast first filter. Lines that do not match are not classified.
GPU_LINE = re.compile(r"NVRM|Xid|amdgpu|kfd|VRAM is lost|fallen off the bus")
_ADDRESS = re.compile(r"\b[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}(?:\.[0-7])?\b")
_XID = re.compile(r"\b(S?)Xid \([^)]{0,40}\): ([0-9]{1,5})\b")
_NONFATAL = re.compile(r"\bnon-?fatal\b", re.IGNORECASE)
_FATAL = re.compile(r"\bfatal\b", re.IGNORECASE)
_AMDGPU = re.compile(r"amdgpu|kfd|VRAM is lost")
_FALLEN_OFF: Final = ("fallen_off_bus", "fail", "fell off the bus")
_INIT_FAILED: Final = ("init_failed", "fail", "did not start")
# The first match is used. Columns: pattern, code, severity, what happened.
_AMDGPU_LINES: tuple[tuple[str, str, FaultSeverity, str], ...] = (
    (r"device lost from bus", *_FALLEN_OFF),
    (r"Fatal error during GPU init", *_INIT_FAILED),
    (r"timeout, but soft recovered", "amdgpu_timeout", "warn", "a job was cancelled"),
    (r"\bring \S+ timeout", "amdgpu_timeout", "fail", "ring timeout"),
    (
        r"(?i)failed to evict (process )?queue|preemption (failed|time ?out)|MES failed to respond",
        *("amdgpu_timeout", "fail", "its queues did not respond"),
    ),
    (
        r"GPU reset(\(\d+\))? (begin|failed|succeeded)"
        r"|GPU Recovery Failed|device wedged|VRAM is lost",
        *("amdgpu_reset", "fail", "GPU reset"),
    ),
    (
        r"(?<![0-9])[1-9][0-9]* (new )?uncorrectable hardware error"
        r"|uncorrectable hardware error ?\(",
        *("amdgpu_uncorrectable", "fail", "uncorrectable hardware error"),
    ),
    (r"\] (no-retry |retry )?page fault", "amdgpu_page_fault", "warn", "page fault"),
)


@dataclass(frozen=True)
class Fault:
    """One type of fault on one device. Repeated lines give equal values."""

    code: str
    severity: FaultSeverity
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
        return _fault(address, *_FALLEN_OFF)
    if "NVRM" in line and "RmInitAdapter failed" in line:
        return _fault(address, *_INIT_FAILED)
    if _AMDGPU.search(line):
        for pattern, code, severity, what in _AMDGPU_LINES:
            if re.search(pattern, line):
                return _fault(address, code, severity, what)
    return None


def _fault(address: str, code: str, severity: FaultSeverity, what: str) -> Fault:
    usual = _PROGRAM_HINT if severity == "warn" else _RESET_HINT
    hint = _POWER_CYCLE_HINT if code in ("fallen_off_bus", "init_failed") else usual
    return Fault(f"kernel_log.{code}", severity, address, what, hint)


def _gpu_xid(xid: int, detail: str, address: str) -> Fault:
    def fault(severity: FaultSeverity, what: str, hint: str = "", code: str = "xid") -> Fault:
        found = _fault(address, code, severity, f"Xid {xid} ({what})")
        return replace(found, hint=hint or found.hint, xid=xid)

    if xid == _XID_FALLEN_OFF:
        return fault("fail", "fell off the bus", code="fallen_off_bus")
    if xid in _RESET_XIDS:
        return fault("fail", _RESET_XIDS[xid])
    if xid in _PROGRAM_XIDS:
        return fault("warn", _PROGRAM_XIDS[xid])
    if xid in _INFO_XIDS:
        return fault("ignore", _INFO_XIDS[xid], "`gpu_health` has the memory's state")
    if xid in _NVLINK_XIDS and _NONFATAL.search(detail):
        return fault("warn", "non-fatal NVLink error", "have the link checked if this continues")
    if xid in _NVLINK_XIDS:
        return fault("fail", "fatal NVLink error")
    if xid == _XID_RECOVERY_ACTION:
        cleared = re.search(r"\bto 0x0\b", detail)
        return fault("ignore", "recovered") if cleared else fault("fail", "recovery needed")
    return fault("warn", "not classified", "look it up in NVIDIA's Xid catalog")


def _switch_xid(sxid: int, detail: str, address: str) -> Fault | None:
    # The lines that follow an SXid repeat its number, with register dumps.
    if "Severity" in detail or not _FATAL.search(detail.lower().replace("nonfatal", "fatal")):
        return None
    severity: FaultSeverity = "warn" if _NONFATAL.search(detail) else "fail"
    hint = "drain the node and reset its GPUs and NVSwitches if it is fatal or continues"
    return Fault("kernel_log.xid", severity, address, f"NVSwitch SXid {sxid}", hint)

"""Disks with errors, and filesystems that the kernel made read-only."""

from __future__ import annotations

import errno
import os
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from fleetcheck.checks.host._state.recent_log import WINDOW, WINDOW_SECONDS
from fleetcheck.checks.host.host.node import Node
from fleetcheck.checks.lib.hardware.sysfs import children, read_int, read_text
from fleetcheck.checks.lib.text import counted, shortened, span
from fleetcheck.checks.observations import Finding, Severity

_DISK_FILESYSTEMS = ("ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs")
# Newer kernels leave a failed ext4 `rw`, and add one of these.
_STOPPED_OPTIONS = {"emergency_ro", "shutdown"}
# Images, virtual drives and network disks, whose errors say nothing about the node.
_NOT_A_DISK = re.compile(r"(loop|sr|fd|nbd|rbd|zram|ram)\d")
_DISK_HINT = "check the disk with `smartctl -a`, and replace it if it has errors"
_READ_ONLY_HINT = "drain the node, see the kernel log for the disk's error, then run fsck"
# Each pattern's group is the device. Columns: code, severity, what happened.
_LOG_RULES: dict[str, tuple[str, Severity, str]] = {
    r"\((?:device )?([\w-]+)[^)]*\):.*(?:Remounting filesystem read-only|forced readonly"
    r"|Shutting down filesystem|has been shut down due)": (
        "read_only",
        "fail",
        "stopped filesystem",
    ),
    r"(nvme\d+): (?:Disabling device after reset|Removing after probe) failure": (
        "disk",
        "fail",
        "failed reset",
    ),
    r"(nvme\d+): (?:I/O .* timeout, reset controller|controller is down)": (
        "disk",
        "warn",
        "controller reset",
    ),
    # Many healthy disks, and virtual ones most of all, refuse to discard or to write zeroes.
    r"(?:I/O|critical (?:medium|target|nexus)|timeout|device offline) error(?:,| on) "
    r"dev(?:ice)? ([\w-]+)(?!.*\((?:DISCARD|WRITE_ZEROES)\))": ("disk", "warn", "I/O error"),
    r"(?:EXT\d-fs error|BTRFS (?:error|critical)(?=.*(?:errs: wr|corrupt))|XFS(?=.*(?:metadata I/O "
    r"error|[Cc]orruption detected|CRC error))) \((?:device )?([\w-]+)": (
        "disk",
        "warn",
        "filesystem error",
    ),
    r"(nvme\w+): no available path": ("disk", "warn", "I/O error"),
    r"Disk failure on ([\w-]+)": ("disk", "warn", "RAID failure"),
}
DISK_PATTERN = "|".join(_LOG_RULES)


def judge_storage(node: Node, messages: Sequence[str]) -> Iterator[Finding]:
    """A fault often shows both in the present state and in the log. It is reported once."""
    findings: dict[tuple[str, str], Finding] = {}
    for finding in (*_judge_mounts(node), *_judge_devices(node), *_judge_log(node, messages)):
        findings.setdefault((finding.code, finding.subject), finding)
    yield from findings.values()


def _finding(code: str, severity: Severity, device: str, message: str) -> Finding:
    hint = _READ_ONLY_HINT if code == "read_only" else _DISK_HINT
    return Finding(f"host.{code}", severity=severity, subject=device, message=message, hint=hint)


def _judge_mounts(node: Node) -> Iterator[Finding]:
    """After an error the filesystem is read-only, while its mount still says `rw`.

    A mount that is meant to be read-only, such as a container's volume, says `ro` itself.
    """
    rows = map(str.split, read_text(node.root / "etc/fstab").splitlines())
    writable = {
        row[1] for row in rows if row[3:] and row[0][0] != "#" and "ro" not in row[3].split(",")
    }
    for line in read_text(node.proc / "self/mountinfo").splitlines():
        mount, _, filesystem = (part.split() for part in line.partition(" - "))
        if len(mount) < 6 or len(filesystem) < 3 or filesystem[0] not in _DISK_FILESYSTEMS:
            continue
        point, options = mount[4], set(filesystem[2].split(","))
        meant_writable = "rw" in mount[5].split(",") or (point in writable and not node.container)
        # A runtime marks a volume `rw` by default, even on a disk that was attached read-only.
        if node.container and read_int(node.sysfs / "dev/block" / mount[2] / "ro"):
            meant_writable = False
        shut_down = filesystem[0] == "xfs" and _gives_io_error(node.root / point.lstrip("/"))
        if shut_down or options & _STOPPED_OPTIONS or ("ro" in options and meant_writable):
            message = f"{point} should be writable, but its filesystem has become read-only"
            yield _finding("read_only", "fail", filesystem[1].removeprefix("/dev/"), message)


def _gives_io_error(point: Path) -> bool:
    """An XFS that was shut down shows it in no other way, and stays so after the log has aged."""
    try:
        point.stat()
    except OSError as error:
        return error.errno == errno.EIO
    return False


def _judge_devices(node: Node) -> Iterator[Finding]:
    for controller in children(node.sysfs / "class/nvme", r"nvme\d+"):
        if read_text(controller / "state") == "dead":
            yield _finding("disk", "fail", controller.name, "should be live, but is dead")
    for array in children(node.sysfs / "block", r"md\d+"):
        # A RAID 0 has no count of missing disks.
        if read_text(array / "md/array_state") == "broken":
            yield _finding("disk", "fail", array.name, "the RAID should work, but has lost a disk")
        elif missing := read_int(array / "md/degraded"):
            message = f"the RAID should be complete, but lacks {counted(missing, 'disk')}"
            yield _finding("disk", "warn", array.name, message)
    for filesystem in children(node.sysfs / "fs/ext4", ".+"):
        age = time.time() - (read_int(filesystem / "last_error_time") or 0)
        if age <= WINDOW_SECONDS and not _NOT_A_DISK.match(filesystem.name):
            message = f"its filesystem had an error {span(age)} ago, expected none"
            yield _finding("disk", "warn", filesystem.name, message)


def _judge_log(node: Node, messages: Sequence[str]) -> Iterator[Finding]:
    for pattern, (code, severity, what) in _LOG_RULES.items():
        by_device: dict[str, list[str]] = {}
        for line in messages:
            if (found := re.search(pattern, line)) and not _NOT_A_DISK.match(found[1]):
                by_device.setdefault(found[1], []).append(line)
        for device, lines in by_device.items():
            message = f"{counted(len(lines), what)} {WINDOW}, expected none: {shortened(lines[-1])}"
            gone = code == "read_only" and _is_unmounted(node, device, lines[-1])
            yield _finding(code, "warn" if gone else severity, device, message)


def _is_unmounted(node: Node, device: str, line: str) -> bool:
    """A cloud volume that is detached from another pod stops too, and then goes away."""
    mounted = node.sysfs / "fs" / ("xfs" if "XFS" in line else "ext4")
    listed = ("XFS" in line or "EXT4" in line) and os.path.isdir(mounted)
    return listed and not os.path.exists(mounted / device)

"""Settings of the kernel and of this process that the GPUs depend on."""

from __future__ import annotations

import ctypes
import os
import re
from collections.abc import Iterator

from fleetcheck.checks.host.host.node import Node
from fleetcheck.checks.lib.hardware.sysfs import read_int, read_pairs, read_text, to_int
from fleetcheck.checks.observations import Finding
from fleetcheck.checks.units import Unit, show

# The usual defaults are 64 KiB and 8 MiB.
_MIN_MEMLOCK_BYTES = 1 << 30
_CAP_IPC_LOCK = 1 << 14
_PEER_MEMORY_MODULES = ("nvidia_peermem", "nv_peer_mem")
_FIRST_DMA_BUF_KERNEL = (5, 12)
# The PCI ids of the MI300 and MI350 families.
_MI300 = re.compile(r"1002:7[45][ab].")
# The kernel's error estimate stops growing here, and it then calls the clock unsynchronized.
_MAX_CLOCK_ERROR_MICROSECONDS = 16_000_000


def judge_memlock(node: Node) -> Iterator[Finding]:
    usable = not node.container or os.path.exists(node.root / "dev/infiniband")
    limit = re.search(r"Max locked memory +([0-9]+)", read_text(node.proc / "self/limits"))
    capabilities = to_int(f"0x{read_pairs(node.proc / 'self/status', ':').get('CapEff')}") or 0
    if not (node.gpus and node.ports and usable and limit) or capabilities & _CAP_IPC_LOCK:
        return
    if int(limit[1]) < _MIN_MEMLOCK_BYTES:
        yield Finding(
            "host.memlock",
            severity="warn",
            subject="memlock",
            message=f"programs may lock {show(int(limit[1]), Unit.BYTES)} of memory, expected "
            "unlimited; RDMA cannot register its buffers",
            hint="start Ray with `ulimit -l unlimited`, systemd's LimitMEMLOCK=infinity, or "
            "the capability IPC_LOCK",
        )


def judge_peermem(node: Node) -> Iterator[Finding]:
    modules = read_pairs(node.proc / "modules")
    nvidia = any(gpu.vendor == "nvidia" for gpu in node.gpus)
    mellanox = any(
        port.device.startswith("mlx") or port.board.startswith("MT") for port in node.ports
    )
    if not (nvidia and mellanox and modules) or any(m in modules for m in _PEER_MEMORY_MODULES):
        return
    release = re.findall(r"[0-9]+", read_text(node.proc / "sys/kernel/osrelease"))[:2]
    open_driver = "Open Kernel Module" in read_text(node.proc / "driver/nvidia/version")
    if not (open_driver and tuple(map(int, release)) >= _FIRST_DMA_BUF_KERNEL):
        yield Finding(
            "host.peermem",
            severity="warn",
            subject="nvidia_peermem",
            message="should be loaded, but is not; RDMA copies go through the host's memory",
            hint="run `modprobe nvidia_peermem`, or use the open driver on Linux 5.12 or newer",
        )


def judge_numa_balancing(node: Node) -> Iterator[Finding]:
    balancing = read_int(node.proc / "sys/kernel/numa_balancing")
    if balancing and any(_MI300.fullmatch(gpu.id) for gpu in node.gpus):
        yield Finding(
            "host.numa_balancing",
            severity="warn",
            subject="kernel.numa_balancing",
            message=f"is {balancing}, expected 0; moving pages stalls AMD Instinct GPUs",
            hint="run `sysctl kernel.numa_balancing=0`, and set it in /etc/sysctl.d",
        )


def judge_clock(node: Node) -> Iterator[Finding]:
    # A virtual machine gets its time from its host. A copy of sysfs is not this kernel's.
    if node.virtual or node.just_booted or not node.gpus or not os.path.ismount(node.sysfs):
        return
    if clock_error() >= _MAX_CLOCK_ERROR_MICROSECONDS:
        yield Finding(
            "host.clock",
            severity="warn",
            subject="system clock",
            message="should be synchronized, but no time service sets it",
            hint="start chrony or systemd-timesyncd, and check it with `timedatectl`",
        )


def clock_error() -> int:
    """The kernel's bound on the clock's error, in microseconds. 0 if it may not be read."""
    # struct timex, with modes 0 to only read. Its fourth member is `maxerror`.
    timex = (ctypes.c_long * 64)()
    ctypes.CDLL(None).adjtimex(timex)
    return int(timex[3])

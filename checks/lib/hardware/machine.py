"""What kind of machine this is. `root` is the folder that holds its sys, proc and dev."""

from __future__ import annotations

import os
import re
import time
from pathlib import Path

from fleetcheck.checks.lib.hardware.sysfs import SYSFS, read_text

# Services such as Fabric Manager get this long to start.
BOOT_GRACE_SECONDS = 300

_CONTAINER_MARKS = (".dockerenv", "run/.containerenv", "run/systemd/container", ".singularity.d")
# containerd and enroot leave no such file.
_CONTAINER_VARIABLES = ("KUBERNETES_SERVICE_HOST", "NVIDIA_VISIBLE_DEVICES")
_VIRTUAL_PRODUCTS = re.compile(
    r"QEMU|KVM|VMware|Xen|Virtual ?(Machine|Box)|OpenStack|Cloud Hyp|KubeVirt|Nutanix AHV"
    r"|Google Compute Engine|Amazon EC2 (?!.*metal)"
)


def uptime() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def in_container(root: Path) -> bool:
    by_env = root == SYSFS.parent and any(name in os.environ for name in _CONTAINER_VARIABLES)
    return by_env or any(os.path.exists(root / mark) for mark in _CONTAINER_MARKS)


def is_virtual(sysfs: Path) -> bool:
    # Arm has no such flag, and some hypervisors hide it.
    flagged = "hypervisor" in read_text(sysfs.parent / "proc/cpuinfo").split()
    product = " ".join(
        read_text(sysfs / "class/dmi/id" / name) for name in ("sys_vendor", "product_name")
    )
    return flagged or bool(
        _VIRTUAL_PRODUCTS.search(product) or read_text(sysfs / "hypervisor/type")
    )

"""This node's physical GPUs, of both vendors, read without a GPU context."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path

from fleetcheck.checks.lib.hardware import amdgpu, nvml
from fleetcheck.checks.lib.hardware.gpu import Gpu
from fleetcheck.checks.lib.hardware.machine import in_container
from fleetcheck.checks.lib.hardware.pci import PciGpu, gpus_on_bus
from fleetcheck.checks.lib.hardware.sysfs import SYSFS, children

DRIVERS = {"nvidia": "nvidia", "amd": "amdgpu"}
_PASSTHROUGH_DRIVERS = ("vfio-pci", "pci-stub", "pciback")


@dataclass
class Inventory:
    """The GPUs that work, and those that should be there and do not."""

    gpus: list[Gpu] = field(default_factory=list)
    # NVML did not start, for a reason other than that there is no NVIDIA driver here.
    nvml_error: nvml.NvmlError | None = None
    # NVML counts these, by index, but cannot talk to them.
    lost: dict[int, nvml.NvmlError] = field(default_factory=dict)
    # On the PCI bus, but no driver shows them.
    missing: list[PciGpu] = field(default_factory=list)
    # Hidden from this process by its container or cgroup.
    withheld: list[PciGpu] = field(default_factory=list)
    # Reserved for virtual machines.
    passed_through: list[PciGpu] = field(default_factory=list)

    @property
    def serving(self) -> list[Gpu]:
        """The GPUs that a model would run on: a CPU's built-in one only if there is no other."""
        return [gpu for gpu in self.gpus if not gpu.integrated] or self.gpus

    @property
    def has_gpu(self) -> bool:
        """Whether the host has any GPU, even one that is broken or hidden."""
        return bool(self.gpus or self.lost or self.missing or self.withheld)


def read_inventory(sysfs: Path = SYSFS) -> Inventory:
    """Ask NVML, amdgpu and the PCI bus. A missing or broken driver is recorded, not raised."""
    inventory = Inventory()
    counted = _add_nvidia(inventory, sysfs)
    on_bus = gpus_on_bus(sysfs)
    # amdgpu goes on listing a GPU that has dropped off the bus.
    silent = {d.address for d in on_bus if d.vendor == "amd" and d.address and not d.answers()}
    inventory.gpus += [gpu for gpu in amdgpu.read_gpus(sysfs, counted) if gpu.address not in silent]
    shown = {gpu.address for gpu in inventory.gpus}
    # Without an address, a GPU may be any of its vendor's on the bus.
    without_address = [gpu.vendor for gpu in inventory.gpus if not gpu.address]
    for device in on_bus:
        if device.address in shown:
            continue
        if device.vendor in without_address:
            without_address.remove(device.vendor)
        elif device.driver in _PASSTHROUGH_DRIVERS or device.driver.endswith("_vfio_pci"):
            inventory.passed_through.append(device)
        elif _is_withheld(device, inventory, sysfs):
            inventory.withheld.append(device)
        else:
            inventory.missing.append(device)
    return inventory


def _add_nvidia(inventory: Inventory, sysfs: Path) -> int:
    count = 0
    try:
        with nvml.open_nvml() as library:
            count = library.count()
            for index in range(count):
                try:
                    inventory.gpus.append(nvml.read_gpu(library, index, sysfs))
                except nvml.NvmlError as error:
                    # NVML counts the GPUs that this process may not open, too.
                    if error.code != nvml.NO_PERMISSION:
                        inventory.lost[index] = error
    except nvml.NvmlError as error:
        if error.code not in (nvml.LIBRARY_NOT_FOUND, nvml.DRIVER_NOT_LOADED):
            inventory.nvml_error = error
    return count


def _is_withheld(device: PciGpu, inventory: Inventory, sysfs: Path) -> bool:
    """The bus shows all of a host's GPUs, even to a container that was given one or none."""
    if device.driver != DRIVERS[device.vendor] or not device.answers():
        return False
    if device.vendor == "amd":
        return amdgpu.withholds_gpus(sysfs)
    nodes = children(sysfs.parent / "dev", r"nvidia\d+")
    granted = [node for node in nodes if os.access(node, os.R_OK | os.W_OK)]
    working = sum(gpu.vendor == "nvidia" for gpu in inventory.gpus)
    confined = len(granted) < len(nodes) or in_container(sysfs.parent)
    return confined and len(granted) <= working + len(inventory.lost)

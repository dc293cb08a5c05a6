"""The machine that a command is judged for: this node, or the one that the spec assumes."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, ClassVar

from fleetcheck.checks.lib.devices.visibility import visible_gpus
from fleetcheck.checks.lib.hardware.gpu import Gpu, parse_arch
from fleetcheck.checks.lib.hardware.inventory import Inventory, read_inventory
from fleetcheck.checks.lib.sizing.devices import usable_devices
from fleetcheck.checks.lib.text import counted
from fleetcheck.checks.serving.launch.command import Command
from fleetcheck.checks.units import Bytes, Parsed, Unit, show

SHM = Path("/dev/shm")
_MAX_GPUS = 1024


@dataclass(frozen=True, kw_only=True)
class Assume:
    """What to take in place of the node's own."""

    __pydantic_config__: ClassVar[dict[str, str]] = {"extra": "forbid"}

    gpus: int | None = None
    """How many GPUs each node has."""
    arch: Annotated[str, Parsed(parse_arch, "architecture")] | None = None
    """Their architecture, such as `sm_120` or `gfx942`."""
    memory: Bytes | None = None
    """The memory of each."""
    version: str | None = None
    """The server's version, such as `0.35.0`, or `b9222` for llama-server."""
    driver: str | None = None
    """The version of NVIDIA's driver."""
    shm: Bytes | None = None
    """The size of /dev/shm."""

    def __post_init__(self) -> None:
        if self.gpus is not None and not 0 <= self.gpus <= _MAX_GPUS:
            raise ValueError(f"assume: gpus must be from 0 to {_MAX_GPUS:,}")
        if self.memory is not None and self.memory < 1 << 20:
            raise ValueError("assume: memory needs a unit, as in 96GB")
        for name, example in (("version", "0.35.0"), ("driver", "580.95")):
            if not re.match(r"[vb]?[0-9]", getattr(self, name) or "0"):
                raise ValueError(f"assume: {name} must be a version such as {example}")

    @property
    def has_hardware(self) -> bool:
        return (self.gpus, self.arch, self.memory) != (None, None, None)

    def __str__(self) -> str:
        parts = [
            self.gpus is not None and counted(self.gpus, "GPU"),
            self.arch,
            self.memory and f"{show(self.memory, Unit.BYTES)} a GPU",
            self.driver and f"driver {self.driver}",
            self.shm is not None and f"{show(self.shm, Unit.BYTES)} of /dev/shm",
        ]
        return ", ".join(part for part in parts if part)


@dataclass(frozen=True, kw_only=True)
class Machine:
    # What the server can use, in its own order.
    devices: list[Gpu]
    # False if the number of GPUs is unknown. `devices` then has as many as the command needs.
    is_counted: bool = True
    # This node is not the one that will serve, so its ports and programs say nothing.
    is_assumed: bool = False
    driver: str = ""
    free_shm: int | None = None
    inventory: Inventory


def read_machine(command: Command, assume: Assume | None, sysfs: Path) -> Machine:
    inventory = read_inventory(sysfs)
    devices = usable_devices(inventory, command.env)
    if assume and (assume.has_hardware or not inventory.has_gpu):
        return _assumed(command, assume, devices)
    drivers = [gpu.driver for gpu in devices if gpu.vendor == "nvidia" and gpu.driver]
    return Machine(
        devices=devices,
        driver=(assume and assume.driver) or next(iter(drivers), ""),
        free_shm=assume.shm if assume and assume.shm is not None else _free_shm(),
        inventory=inventory,
    )


def _free_shm() -> int | None:
    if not SHM.is_dir():
        return None
    room = os.statvfs(SHM)
    # A tmpfs without a limit has no size.
    return room.f_bavail * room.f_frsize if room.f_blocks else None


def _assumed(command: Command, assume: Assume, own: list[Gpu]) -> Machine:
    """What `assume` leaves out is as this node's first GPU has it."""
    like = own[0] if own else Gpu(index=0, vendor="nvidia", name="")
    arch = assume.arch or like.arch
    gpu = Gpu(
        index=0,
        vendor="amd" if arch and arch.startswith("gfx") else "nvidia",
        name="assumed GPU",
        arch=arch,
        memory_bytes=assume.memory or like.memory_bytes,
    )
    count = len(own) or _MAX_GPUS if assume.gpus is None else assume.gpus
    gpus = [replace(gpu, index=index) for index in range(count)]
    # Only the command's own variables hide assumed GPUs, and only by number.
    masks = {
        name: command.env[name]
        for name in command.invocation.variables
        if re.fullmatch(r"[-0-9, ]*", command.env[name])
    }
    devices = visible_gpus(gpus, gpu.vendor, masks)
    return Machine(
        devices=devices,
        is_counted=len(devices) < _MAX_GPUS,
        is_assumed=True,
        driver=assume.driver or "",
        free_shm=assume.shm,
        inventory=Inventory(gpus),
    )

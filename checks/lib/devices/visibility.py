"""Which of the driver's GPUs the environment lets a CUDA or ROCm program see."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from fleetcheck.checks.lib.hardware.gpu import Gpu, Vendor

MASKS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


def active_masks(env: Mapping[str, str] = os.environ) -> str:
    """Write `CUDA_VISIBLE_DEVICES='0,1'`, or "" if no such variable is set."""
    return ", ".join(f"{name}={env[name]!r}" for name in MASKS if name in env)


def visible_gpus(
    gpus: Sequence[Gpu], vendor: Vendor | None, env: Mapping[str, str] = os.environ
) -> list[Gpu]:
    """One entry for each device that the runtime should list, in its likely order.

    An AMD GPU comes once for each of its partitions. Without a vendor, as for Vulkan, no GPU is
    hidden.
    """
    if vendor is None:
        return list(gpus)
    own = [gpu for gpu in gpus if gpu.vendor == vendor]
    if vendor == "nvidia":
        return _masked(own, env.get("CUDA_VISIBLE_DEVICES"))
    devices = [gpu for gpu in own for _ in range(gpu.partitions)]
    # HIP's mask applies to the devices that ROCr's mask leaves.
    after_rocr = _masked(devices, env.get("ROCR_VISIBLE_DEVICES"))
    return _masked(after_rocr, env.get("HIP_VISIBLE_DEVICES", env.get("CUDA_VISIBLE_DEVICES")))


def _masked(gpus: list[Gpu], mask: str | None) -> list[Gpu]:
    if mask is None:
        return gpus
    chosen: list[int] = []
    for entry in (part.strip() for part in mask.split(",")):
        named = [index for index, gpu in enumerate(gpus) if _matches(entry, index, gpu)]
        # The runtimes stop at the first entry that matches no GPU.
        if not named:
            break
        chosen += [index for index in named if index not in chosen][:1]
    return [gpus[index] for index in chosen]


def _matches(entry: str, index: int, gpu: Gpu) -> bool:
    if entry.startswith("MIG-"):
        return gpu.mig
    if entry.startswith("GPU-"):
        return gpu.uuid.lower().startswith(entry.lower())
    return entry == str(index)

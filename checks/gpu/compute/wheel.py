"""Whether a torch build has kernels for a GPU."""

from __future__ import annotations

import re
from collections.abc import Sequence

from fleetcheck.checks.lib.devices.selection import Device

_CUDA_TARGET = re.compile(r"(sm|compute)_(\d+)(\d)([af]?)")
_GENERIC_TARGET = re.compile(r"(gfx\d+)(?:-(\d))?-generic")


def runtime_arch(device: Device) -> str:
    """The architecture that kernels are picked for, which HSA_OVERRIDE_GFX_VERSION changes."""
    import torch

    properties = torch.cuda.get_device_properties(device.name)
    if torch.version.hip:
        return str(properties.gcnArchName).partition(":")[0]
    return f"sm_{properties.major}{properties.minor}"


def has_kernels(arch: str, built_for: Sequence[str]) -> bool:
    runs_on = _cuda_runs_on if arch.startswith("sm_") else _rocm_runs_on
    return any(runs_on(target, arch) for target in built_for)


def _cuda_runs_on(target: str, arch: str) -> bool:
    built, gpu = _CUDA_TARGET.fullmatch(target), _CUDA_TARGET.fullmatch(arch)
    if not built or not gpu:
        return False
    needed, present = (int(built[2]), int(built[3])), (int(gpu[2]), int(gpu[3]))
    if built[4] == "a":
        return needed == present
    # PTX runs on any newer GPU. Machine code and family-specific code need the same major version.
    portable = built[1] == "compute" and not built[4]
    return needed <= present and (portable or needed[0] == present[0])


def _rocm_runs_on(target: str, arch: str) -> bool:
    name = target.partition(":")[0]
    if generic := _GENERIC_TARGET.fullmatch(name):
        # An architecture ends in one digit each for its minor version and stepping.
        return arch[:-2] == generic[1] and generic[2] in (None, arch[-2])
    return name in (arch, "amdgcnspirv")

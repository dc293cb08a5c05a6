"""Reads what the speed rules need from torch and the driver."""

from __future__ import annotations

import os
from contextlib import AbstractContextManager, suppress
from dataclasses import replace

from fleetcheck.checks.gpu._state.clocks import Clocks, Ratings, read_clocks, read_ratings
from fleetcheck.checks.gpu._state.watching import watching
from fleetcheck.checks.gpu._workloads.speed_rules import Card
from fleetcheck.checks.lib.devices.busy import WhenBusy
from fleetcheck.checks.lib.devices.selection import Device
from fleetcheck.checks.lib.hardware.nvml import NvmlError

# Each gives a process only some of the GPU's units.
_UNIT_LIMITS = ("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "HSA_CU_MASK", "ROC_GLOBAL_CU_MASK")
_READINGS, _MIN_INTERVAL_SECONDS = 20, 0.01


def read_card(device: Device, when_busy: WhenBusy) -> Card:
    import torch

    properties, ratings = torch.cuda.get_device_properties(device.name), Ratings()
    # If the GPU is lost, the workload fails too and reports it.
    with suppress(NvmlError):
        ratings = read_ratings(device.gpu) if device.gpu else ratings
    # amdgpu has no file for it, and older releases of torch do not report it.
    bus_bits = ratings.bus_bits or getattr(properties, "memory_bus_width", 0)
    sharing = {
        "`when_busy` is `share`": when_busy == "share",
        "it is only a part of a GPU": device.is_part or ratings.virtual,
        **{f"{name} is set": name in os.environ for name in _UNIT_LIMITS},
    }
    return Card(
        device=device,
        units=properties.multi_processor_count,
        ratings=replace(ratings, bus_bits=bus_bits),
        shared=next((reason for reason, applies in sharing.items() if applies), ""),
    )


def watching_clocks(device: Device, seconds: float) -> AbstractContextManager[list[Clocks]]:
    return watching(device.gpu, read_clocks, max(seconds / _READINGS, _MIN_INTERVAL_SECONDS))

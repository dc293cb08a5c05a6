"""The `gemm` kind."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from fleetcheck.checks.base import CodeInfo, Host
from fleetcheck.checks.gpu._workloads.matmul import (
    LACKS_TYPE,
    Dtype,
    lacks_type,
    precision_of,
    require_matrix,
    sized_matmul,
    unsupported,
)
from fleetcheck.checks.lib.devices.selection import ComputingCheck, Device, describe_devices
from fleetcheck.checks.lib.devices.timing import median_seconds
from fleetcheck.checks.lib.devices.workload import (
    WORKLOAD_CODES,
    on_each,
    require_positive,
    wrong_result,
)
from fleetcheck.checks.observations import Measurement, NotChecked, Observation, Step, Summary
from fleetcheck.checks.units import Seconds, Unit, show

_DEFAULT_DTYPES: tuple[Dtype, ...] = ("fp32", "fp16", "bf16")
_UNSUPPORTED = re.compile(r"not implemented|not.supported|only supported", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class Gemm(ComputingCheck):
    """Times matrix multiplication for each GPU and type, and verifies the result."""

    kind = "gemm"
    benchmark = True
    measurements = {
        "throughput": "Floating-point operations a second, by `gpu` and `dtype`.",
        "size": "Rows and columns of each matrix, by `gpu` and `dtype`.",
    }
    codes = {
        **WORKLOAD_CODES,
        "gemm.wrong_result": CodeInfo(
            "A product is outside the error bound of its type.", "inspect_hardware"
        ),
        "gemm.unsupported": CodeInfo(
            "The device cannot multiply in a type that `dtypes` lists.", "fix_spec"
        ),
    }

    dtypes: tuple[Dtype, ...] = ()
    """The types to measure. By default fp32, fp16 and bf16, where the device supports them.
    fp8 needs torch 2.5."""
    size: int | None = None
    """Rows and columns of each matrix. By default up to 8192, as free memory and speed allow."""
    duration: Seconds = 1.0
    """How long to time each type on each device."""

    def __post_init__(self) -> None:
        require_positive(duration=self.duration)
        require_matrix(self.size)

    def default_timeout(self) -> float:
        return super().default_timeout() + 40 * self.duration

    def run(self, host: Host) -> Iterator[Observation]:
        devices = yield from self.devices(host)
        slowest: dict[str, float] = {}
        for seen in on_each(devices, self._each_type):
            if isinstance(seen, Measurement) and seen.name == "throughput":
                dtype = seen.labels["dtype"]
                slowest[dtype] = min(seen.value, slowest.get(dtype, seen.value))
            yield seen
        if slowest:
            speeds = ", ".join(f"{name} {show(v, Unit.FLOPS)}" for name, v in slowest.items())
            yield Summary(f"{describe_devices(devices)}, at least: {speeds}")

    def _each_type(self, device: Device) -> Iterator[Observation]:
        for dtype in dict.fromkeys(self.dtypes or _DEFAULT_DTYPES):
            if lacks_type(device, dtype):
                yield self._unsupported(device, dtype, LACKS_TYPE)
                continue
            yield Step(f"multiply {dtype} matrices on {device.subject}")
            try:
                with precision_of(dtype):
                    yield from self._measure(device, dtype)
            except RuntimeError as error:
                if dtype == "fp32" or not _UNSUPPORTED.search(str(error)):
                    raise
                yield self._unsupported(device, dtype, str(error).splitlines()[0])

    def _measure(self, device: Device, dtype: Dtype) -> Iterator[Observation]:
        matmul = sized_matmul(device, dtype, self.size)
        seconds = median_seconds(matmul.run, device, budget=self.duration)
        if fault := matmul.fault():
            message = f"in a {dtype} product of size {matmul.size}, {fault}"
            yield wrong_result("gemm.wrong_result", device, message)
            return
        speed = matmul.operations / seconds
        yield device.measurement("throughput", speed, Unit.FLOPS, "higher", dtype=dtype)
        yield device.measurement("size", matmul.size, Unit.NUMBER, dtype=dtype)

    def _unsupported(self, device: Device, dtype: Dtype, why: str) -> Observation:
        if not self.dtypes:
            return NotChecked(device.subject, f"{dtype}: {why}")
        return unsupported("gemm.unsupported", device, dtype, why, f"leave {dtype} out of `dtypes`")

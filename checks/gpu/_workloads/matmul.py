"""A multiplication of two random square matrices that can be repeated and verified."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, Literal

from fleetcheck.checks.lib.devices.selection import Device
from fleetcheck.checks.lib.devices.timing import seconds_of
from fleetcheck.checks.lib.devices.workload import copy_to, describe_wrong
from fleetcheck.checks.lib.hardware.host_memory import available_host_bytes
from fleetcheck.checks.observations import Finding

Dtype = Literal["fp32", "tf32", "fp16", "bf16", "fp8"]

# torch's name for each type, and its tolerance: |error| <= tolerance * (|value| + typical value).
_TYPES: dict[Dtype, tuple[str, float]] = {
    "fp32": ("float32", 2**-10),
    "tf32": ("float32", 2**-9),
    "fp16": ("float16", 2**-7),
    "bf16": ("bfloat16", 2**-5),
    "fp8": ("float8_e4m3fn", 2**-4),
}
LACKS_TYPE = "the device does not support it"
_CHECKSUM_TOLERANCE = 2**-10
_MIN_SIZE, _MAX_CPU_SIZE, _MAX_GPU_SIZE = 256, 1024, 8192
_MAX_CALL_SECONDS = 0.25
# Covers the operands, the result, their fp32 copies and the comparison's temporary tensors.
_BYTES_PER_ELEMENT = 40


@lru_cache(maxsize=8)
def _operands(size: int) -> Any:
    """Rounded to bf16, so that the wider types hold them exactly."""
    import torch

    return torch.randn(2, size, size, generator=torch.Generator().manual_seed(size)).bfloat16()


class Matmul:
    """`run` queues one multiplication into `result`."""

    def __init__(self, device: Device, dtype: Dtype, size: int) -> None:
        import torch

        self.device, self.dtype, self.size = device, dtype, size
        self.operations = 2 * size**3
        name, self._tolerance = _TYPES[dtype]
        if dtype == "fp8" and torch.version.hip and device.gpu and device.gpu.arch == "gfx942":
            name += "uz"
        self._on_host = _operands(size).to(getattr(torch, name))
        self._left, self._right = copy_to(device, self._on_host)
        # Starts as NaN, to catch a kernel that writes nothing.
        result_type = torch.bfloat16 if dtype == "fp8" else self._left.dtype
        self.result = torch.full_like(self._left, math.nan, dtype=result_type)
        self._scale = copy_to(device, torch.ones(()))
        # The right operand is transposed, as a linear layer's weights are.
        self._right = self._right.t()

    def run(self) -> None:
        import torch

        if self.dtype == "fp8":
            self.result = torch._scaled_mm(
                self._left, self._right, self._scale, self._scale, out_dtype=torch.bfloat16
            )
        else:
            torch.mm(self._left, self._right, out=self.result)

    def fault(self) -> str | None:
        """Describe what is wrong with `result`. None if it is right.

        The host would take too long to multiply the matrices. So the device computes a reference
        in fp32. The host verifies the reference by a checksum of each row, then compares the two.
        """
        import torch

        found = self.result.cpu().float()
        reference = torch.mm(self._left.float(), self._right.float()).cpu()
        left, right = self._on_host.float()
        signs = torch.randint(2, (self.size,), generator=torch.Generator().manual_seed(0)) * 2.0 - 1
        drift = torch.mv(reference, signs) - torch.mv(left, torch.mv(right.t(), signs))
        # Written so that a NaN counts as wrong.
        if rows := int((~(drift.abs() <= _CHECKSUM_TOLERANCE * self.size)).count_nonzero()):
            if not found.count_nonzero():
                return f"all {found.numel():,} values are zero"
            return f"{rows:,} of {self.size:,} rows are wrong"
        allowed = reference.abs().add_(math.sqrt(self.size)).mul_(self._tolerance)
        return describe_wrong(found, ~(reference.sub_(found).abs_() <= allowed))


@contextmanager
def precision_of(dtype: Dtype) -> Iterator[None]:
    """Let fp32 products use TF32 only if that is the type being measured."""
    import torch

    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if dtype == "tf32" else "highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def sized_matmul(device: Device, dtype: Dtype, size: int | None) -> Matmul:
    """Without a `size`, use the largest that fits in half the free memory and is fast enough."""
    if size is not None:
        return Matmul(device, dtype, size)
    # The host holds copies too, to verify them.
    fits = math.isqrt(min(device.free_bytes(), available_host_bytes()) // 2 // _BYTES_PER_ELEMENT)
    largest = min(fits, _MAX_GPU_SIZE if device.is_gpu else _MAX_CPU_SIZE)
    matmul = Matmul(device, dtype, _MIN_SIZE)
    while matmul.size * 2 <= largest:
        # The best of three, since the first call loads the kernel.
        seconds = min(seconds_of(matmul.run, device) for _ in range(3))
        if seconds * 8 > _MAX_CALL_SECONDS:
            break
        matmul = Matmul(device, dtype, matmul.size * 2)
    return matmul


def lacks_type(device: Device, dtype: Dtype) -> bool:
    """Whether the device is known not to support this type."""
    import torch

    if not device.is_gpu:
        return dtype == "tf32"
    if torch.version.hip:
        return dtype == "tf32" and not (device.gpu and device.gpu.arch == "gfx942")
    first = {"tf32": (8, 0), "bf16": (8, 0), "fp8": (8, 9)}.get(dtype, (0, 0))
    return bool(torch.cuda.get_device_capability(device.name) < first)


def unsupported(code: str, device: Device, dtype: Dtype, why: str, hint: str) -> Finding:
    message = f"{dtype} was asked for, but {why}"
    return Finding(code, severity="error", subject=device.subject, message=message, hint=hint)


def require_matrix(size: int | None) -> None:
    if size is not None and (size < 16 or size % 16):
        raise ValueError(f"size must be a multiple of 16, not {size}")

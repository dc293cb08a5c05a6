"""Launches the Triton kernels on torch's tensors, with the signatures of the eager layers."""

from __future__ import annotations

import torch
import triton
from torch import Tensor

from fleetcheck.checks.serving.kernels import triton_kernels as kernels
from fleetcheck.checks.serving.kernels.eager import EPSILON, Layer


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    rows, columns = x.shape
    out = torch.empty_like(x)
    block = triton.next_power_of_2(columns)
    kernels.rms_norm[(rows,)](x, weight, out, columns, EPSILON, block=block)
    return out


def _projection(name: str) -> Layer:
    kernel, blocks = getattr(kernels, name), kernels.BLOCKS[name]

    def project(x: Tensor, *weights: Tensor) -> Tensor:
        (m, k), n = x.shape, weights[0].shape[0]
        out = x.new_empty((m, n))
        grid = (triton.cdiv(n, blocks["block_n"]), triton.cdiv(m, blocks["block_m"]))
        kernel[grid](x, *weights, out, m, n, k, **blocks)
        return out

    return project


def add(x: Tensor, y: Tensor) -> Tensor:
    out, size, block = torch.empty_like(x), x.numel(), kernels.BLOCKS["add"]["block"]
    kernels.add[(triton.cdiv(size, block),)](x, y, out, size, block=block)
    return out


LAYERS: dict[str, Layer] = {
    "rms_norm": rms_norm,
    **{name: _projection(name) for name in ("quantized_matmul", "gate_up", "down")},
    "add": add,
}

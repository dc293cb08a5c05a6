"""Launches the Triton kernels on torch's tensors, with the signatures of the eager layers."""

from __future__ import annotations

from collections.abc import Mapping

import torch
import triton
from torch import Tensor

from fleetcheck.checks.serving.kernels import triton_kernels as kernels
from fleetcheck.checks.serving.kernels.eager import EPSILON, Layer
from fleetcheck.checks.serving.kernels.tuning import TILES


def rms_norm(x: Tensor, weight: Tensor, tile: Mapping[str, int] = TILES["rms_norm"][0]) -> Tensor:
    rows, columns = x.shape
    out = torch.empty_like(x)
    block = triton.next_power_of_2(columns)
    kernels.rms_norm[(rows,)](x, weight, out, columns, EPSILON, block=block, **tile)
    return out


def _projection(name: str) -> Layer:
    kernel = getattr(kernels, name)

    def project(x: Tensor, *weights: Tensor, tile: Mapping[str, int] = TILES[name][0]) -> Tensor:
        (m, k), n = x.shape, weights[0].shape[0]
        out = x.new_empty((m, n))
        grid = (triton.cdiv(n, tile["block_n"]), triton.cdiv(m, tile["block_m"]))
        kernel[grid](x, *weights, out, m, n, k, **tile)
        return out

    return project


def add(x: Tensor, y: Tensor, tile: Mapping[str, int] = TILES["add"][0]) -> Tensor:
    out, size = torch.empty_like(x), x.numel()
    kernels.add[(triton.cdiv(size, tile["block"]),)](x, y, out, size, **tile)
    return out


LAYERS: dict[str, Layer] = {
    "rms_norm": rms_norm,
    **{name: _projection(name) for name in ("quantized_matmul", "gate_up", "down")},
    "add": add,
}

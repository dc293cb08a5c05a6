"""The tiles that each Triton kernel may use, and the choice of the fastest on this GPU.

`triton.autotune` would do the choosing in the first call and add its own time to every launch.
That would change what `compile_time` and `run_time` mean.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fleetcheck.checks.lib.devices.errors import is_device_error, is_out_of_memory

Tile = dict[str, int]


def _tile(m: int, n: int, k: int, **launch: int) -> Tile:
    return {"block_m": m, "block_n": n, "block_k": k, **launch}


# Decoding has few rows, so reading the weights limits the speed. Narrow tiles spread that over more
# compute units, and more stages keep more reads under way. Each kernel's first tile must fit any
# GPU, so also the 64 KiB of shared memory of AMD's.
TILES: dict[str, list[Tile]] = {
    "rms_norm": [{}, {"num_warps": 8}, {"num_warps": 16}],
    # Its `block_k` must be the quantization group.
    "quantized_matmul": [
        _tile(16, 32, 128),
        _tile(16, 16, 128, num_warps=2, num_stages=4),
        _tile(16, 64, 128, num_stages=4),
        _tile(64, 64, 128),
    ],
    "gate_up": [
        _tile(16, 32, 128),
        _tile(16, 16, 256, num_warps=2),
        _tile(16, 32, 256, num_stages=4),
        _tile(16, 64, 64, num_stages=5),
        _tile(64, 64, 64),
    ],
    "down": [
        _tile(16, 16, 256),
        _tile(16, 16, 256, num_warps=2, num_stages=6),
        _tile(16, 16, 512, num_warps=2, num_stages=4),
        _tile(16, 32, 256, num_stages=5),
        _tile(64, 32, 128),
    ],
    "add": [{"block": 1024}, {"block": 256, "num_warps": 1}, {"block": 4096, "num_warps": 8}],
}
_WARM_UP_MILLISECONDS, _TIMING_MILLISECONDS = 10, 40


def device_seconds(call: Callable[[], object]) -> float:
    """The GPU's own time for a call, with a cold L2 cache. Infinite if it cannot run here."""
    from triton.testing import do_bench

    try:
        times = {"warmup": _WARM_UP_MILLISECONDS, "rep": _TIMING_MILLISECONDS}
        return float(do_bench(call, return_mode="median", **times)) / 1000
    except Exception as error:
        # A tile may need more shared memory or registers than this GPU has.
        if is_device_error(error) and not is_out_of_memory(error):
            raise
        return math.inf


def fastest_tile(name: str, layer: Callable[..., Any], arguments: Sequence[Any]) -> Tile:
    """The first tile, if none can be timed."""
    return min(TILES[name], key=lambda tile: device_seconds(partial(layer, *arguments, tile=tile)))

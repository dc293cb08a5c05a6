"""The `fit` kind."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from fleetcheck.checks.base import Check, CodeInfo, Host, Level
from fleetcheck.checks.lib.formats.checkpoint import reading_checkpoint
from fleetcheck.checks.lib.formats.faults import READ_CODES
from fleetcheck.checks.lib.formats.finding_paths import locates_files
from fleetcheck.checks.lib.formats.locate import HUB_OFFLINE_ENV
from fleetcheck.checks.lib.formats.model_faults import MODEL_CODES
from fleetcheck.checks.lib.hardware.inventory import read_inventory
from fleetcheck.checks.lib.hardware.sysfs import SYSFS
from fleetcheck.checks.lib.sizing.footprint import Footprint, footprint
from fleetcheck.checks.lib.text import counted
from fleetcheck.checks.observations import (
    Finding,
    Measurement,
    NotChecked,
    Observation,
    Severity,
    Skipped,
    Step,
    Summary,
)
from fleetcheck.checks.units import Ratio, Unit, show

_KV_BYTES = {"fp32": 4, "fp16": 2, "bf16": 2, "fp8": 1, "q8_0": 34 / 32, "q4_0": 18 / 32}
_DEFAULT_UTILIZATION = 0.9
_MAX_TOKENS = 1 << 40
_SMALLER = "use more or larger GPUs, or a smaller quantization"


def _size(nbytes: float) -> str:
    return show(nbytes, Unit.BYTES)


@dataclass(frozen=True, kw_only=True)
class Fit(Check):
    """A model's weights and KV cache fit in this node's GPU memory.

    The sizes are calculated from the headers and the config, and the calculation is shown.
    Activations and the server's own memory are not counted, so a model that does not fit here
    cannot be served. Use `utilization` to keep room for them. A host without a GPU is skipped.
    """

    kind = "fit"
    level = Level.QUICK
    measurements = {
        "weights": "The weights as stored, in bytes.",
        "kv_cache": "The KV cache for `concurrency` sequences of `context` tokens, in bytes.",
        "capacity": "The memory of the GPUs that the model is split over, in bytes.",
        "share": "Weights and cache, as a share of that memory.",
    }
    codes = {
        "fit.too_large": CodeInfo(
            "The weights, or weights and cache, exceed the GPUs' memory.", "fix_spec"
        ),
        "fit.tight": CodeInfo(
            "The model fits, but takes more of some GPU than `utilization` allows.", "fix_spec"
        ),
        "fit.no_gpu": CodeInfo(
            "There are too few GPUs, or their memory sizes cannot be read.", "fix_software"
        ),
        "fit.unknown_cache": CodeInfo(
            "The size of the cache at `context` cannot be calculated.", "fix_spec"
        ),
        "model.bad_config": MODEL_CODES["model.bad_config"],
        **READ_CODES,
    }

    path: Path
    """A folder, a file, or a hub id in the node's cache: `repo`, `repo@revision`, `repo:QUANT`."""
    context: int | None = None
    """Tokens in each sequence. Default: the model's maximum, which only warns if too large."""
    concurrency: int = 1
    """How many sequences of that length are held at once."""
    gpus: int | None = None
    """How many GPUs one copy of the model is split over. Default: all of the node's."""
    kv_dtype: Literal["fp32", "fp16", "bf16", "fp8", "q8_0", "q4_0"] = "fp16"
    """The type in which the server keeps keys and values."""
    utilization: Ratio | None = None
    """The share of each GPU that the model may take. Default: 90%, which only warns if exceeded."""
    sysfs: Path = SYSFS
    """Where sysfs is mounted."""

    def __post_init__(self) -> None:
        for name in ("context", "concurrency", "gpus"):
            value = getattr(self, name)
            if value is not None and not 1 <= value <= _MAX_TOKENS:
                raise ValueError(f"{name} must be from 1 to {_MAX_TOKENS:,}")
        if self.utilization is not None and not 0 < self.utilization <= 1:
            raise ValueError("utilization must be above 0 and at most 100%")

    def default_env(self) -> Mapping[str, str]:
        return HUB_OFFLINE_ENV

    @locates_files
    def run(self, host: Host) -> Iterator[Observation]:
        checkpoint = yield from reading_checkpoint(self.path)
        if checkpoint.damage:
            yield from checkpoint.findings
            return
        yield Step("read the GPUs' memory sizes")
        inventory = read_inventory(self.sysfs)
        yield Step("calculate the size of the KV cache")
        model = footprint(checkpoint)
        context = self.context or (model.cache and model.cache.max_context) or 0
        cache = self._cache_bytes(model, context)
        arithmetic = self._arithmetic(model, context)
        yield Measurement("weights", model.weights, Unit.BYTES)
        if model.cache is not None and context:
            yield Measurement("kv_cache", cache, Unit.BYTES)
        if not (inventory.has_gpu or inventory.nvml_error or self.gpus):
            yield Skipped(f"this host has no GPU; the model needs {arithmetic}")
            return
        yield from self._unknown_sizes(model, context)
        sizes = sorted((gpu.memory_bytes or 0 for gpu in inventory.serving), reverse=True)
        sizes = sizes[: self.gpus]
        if len(sizes) < (self.gpus or 1) or not all(sizes):
            yield self._no_gpu(sizes)
            yield Summary(arithmetic)
            return
        same_size = len(set(sizes)) == 1
        memory = f"{len(sizes)} x {_size(sizes[0])}" if same_size else " + ".join(map(_size, sizes))
        share = (model.weights + cache) / sum(sizes)
        arithmetic += f", {share:.0%} of {memory} GPU memory"
        yield Measurement("capacity", sum(sizes), Unit.BYTES)
        yield Measurement("share", share, Unit.RATIO)
        yield from self._judge(model, context, sizes, arithmetic)
        yield Summary(arithmetic)

    def _bytes(self, elements: int) -> int:
        return math.ceil(elements * self.concurrency * _KV_BYTES[self.kv_dtype])

    def _cache_bytes(self, model: Footprint, context: int) -> int:
        return self._bytes(model.cache.elements(context)) if model.cache else 0

    def _arithmetic(self, model: Footprint, context: int) -> str:
        weights = f"weights {_size(model.weights)}"
        if not (model.cache and model.cache.layers and context):
            return weights
        cache = self._cache_bytes(model, context)
        factors = (
            f"{model.cache.arithmetic(context)} x {counted(self.concurrency, 'sequence')} "
            f"x {_KV_BYTES[self.kv_dtype]:g} B"
        )
        return f"{weights} + KV cache {_size(cache)} [{factors}] = {_size(model.weights + cache)}"

    def _unknown_sizes(self, model: Footprint, context: int) -> Iterator[Observation]:
        if model.chosen:
            yield NotChecked(str(self.path), f"all but its smallest model, {model.chosen}")
        if model.cache is None and self.context:
            yield Finding(
                "fit.unknown_cache",
                severity="error",
                subject=str(self.path),
                message=f"its config does not give the cache size for {self.context:,} tokens",
                hint="leave out `context` to check the weights alone",
            )
        elif model.cache is None or (model.cache.layers and not context):
            yield NotChecked("KV cache", "the config does not show its size")

    def _no_gpu(self, sizes: list[int]) -> Finding:
        known = sum(map(bool, sizes))
        return Finding(
            "fit.no_gpu",
            severity="fail" if len(sizes) < (self.gpus or 0) else "error",
            subject="GPUs",
            message=f"the memory of {counted(known, 'GPU')} can be read, "
            f"{self.gpus or len(sizes) or 1} needed",
            hint="the `gpus` check says what is wrong with this node's GPUs",
        )

    def _judge(
        self, model: Footprint, context: int, sizes: list[int], arithmetic: str
    ) -> Iterator[Finding]:
        usable = self.utilization or _DEFAULT_UTILIZATION
        limit = sum(sizes) * (self.utilization or 1)
        if self.utilization:
            arithmetic += f", of which {usable:.0%} may be used"
        load = model.weights + self._cache_bytes(model, context)
        if load > limit:
            severity, hint = self._severity_and_hint(model, limit, sum(sizes) * usable)
            subject = str(self.path)
            yield Finding(
                "fit.too_large", severity=severity, subject=subject, message=arithmetic, hint=hint
            )
            return
        # llama.cpp splits layers by each GPU's size. Tensor parallelism splits equally.
        where, room = "the GPUs hold", sum(sizes)
        if not model.offloads:
            elements = model.cache.elements_per_gpu(context, len(sizes)) if model.cache else 0
            load = model.weights // len(sizes) + self._bytes(elements)
            where, room = "a GPU holds", sizes[-1]
        if load > room * usable:
            yield Finding(
                "fit.tight",
                severity="warn",
                subject=str(self.path),
                message=f"{where} {_size(load)} of {_size(room)}, over {usable:.0%}: {arithmetic}",
                hint=f"activations need room too: lower `context` or `concurrency`, or {_SMALLER}",
            )

    def _severity_and_hint(
        self, model: Footprint, limit: float, usable: float
    ) -> tuple[Severity, str]:
        """Fail if the spec asked for these sizes, or if no usual server setting would help."""
        asked = bool(self.context or self.gpus or self.utilization or self.concurrency > 1)
        cache = self._cache_bytes(model, self.context or 0)
        if model.saved_at_16_bits and model.weights - model.saved_at_16_bits + cache <= limit:
            return "warn", "the weights are float32: have the server load them at 16 bits"
        if model.weights > limit:
            if model.offloads and not asked:
                return "warn", f"the server must leave some weights on the CPU; or {_SMALLER}"
            return "fail", _SMALLER
        room = usable - model.weights
        longest = bisect_right(range(_MAX_TOKENS), room, key=lambda n: self._cache_bytes(model, n))
        fitting = f"a context of about {longest - 1:,} fits" if longest > 1 else "no context fits"
        hint = f"{fitting}; for more, set a smaller `kv_dtype` or `concurrency`, or {_SMALLER}"
        return ("fail" if self.context else "warn"), hint

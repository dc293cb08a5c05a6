"""Decodes sequences alone and then in batches, and compares their speed and their logits."""

from __future__ import annotations

import statistics
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fleetcheck.checks.lib.devices.errors import is_device_error
from fleetcheck.checks.lib.devices.selection import Device
from fleetcheck.checks.lib.text import describe_error
from fleetcheck.checks.observations import (
    Finding,
    Measurement,
    NotApplicableError,
    Observation,
    Step,
)
from fleetcheck.checks.serving._language_model.loading import ModelPlan
from fleetcheck.checks.serving.batch_decode.logits import (
    TOLERANCE,
    describe_invalid,
    worst_sequence,
)
from fleetcheck.checks.serving.batch_decode.steps import (
    PROMPT_TOKENS,
    Decoded,
    decode,
    seeded_tokens,
)
from fleetcheck.checks.units import Unit

_WARM_UP_STEPS = 2


@dataclass(frozen=True)
class Comparison:
    model: Any
    device: Device
    layers: int
    plan: ModelPlan
    tolerance: float | None

    def run(self, sizes: list[int], steps: int) -> Generator[Observation, None, dict[int, float]]:
        """Return the speed-up of each batch size whose logits were right."""
        tokens = seeded_tokens(max(sizes), steps, self.plan.text_config.vocab_size)
        alone = yield from self._decode(list(tokens.unsqueeze(1)))
        if alone is None:
            return {}
        single_time = statistics.median(alone.step_seconds)
        yield self._time(1, single_time)
        speedups = {}
        for size in sizes:
            batch = yield from self._decode([tokens[:size]])
            if batch and (yield from self._agrees(batch.logits, alone.logits[:size])):
                batch_time = statistics.median(batch.step_seconds) / size
                speedups[size] = single_time / batch_time
                yield self._time(size, batch_time)
                # Not compared across nodes: a node that is faster at batch 1 has a lower one.
                yield self.device.measurement(
                    "speedup", speedups[size], Unit.RATIO, batch=str(size)
                )
        return speedups

    def _subject(self, size: int) -> str:
        return f"batch {size} on {self.device.subject}"

    def _time(self, size: int, seconds: float) -> Measurement:
        labels = {"batch": str(size), "layers": str(self.layers)}
        return self.device.measurement("time_per_token", seconds, Unit.SECONDS, "lower", **labels)

    def _decode(self, batches: list[Tensor]) -> Generator[Observation, None, Decoded | None]:
        """Warm up, then decode batches of one size in turn. None after a failure."""
        subject = self._subject(len(batches[0]))
        yield Step(f"decode {subject}")
        try:
            decode(self.model, batches[0][:, : PROMPT_TOKENS + _WARM_UP_STEPS], self.device)
            runs = [decode(self.model, batch, self.device) for batch in batches]
        except Exception as error:
            if isinstance(error, NotApplicableError) or is_device_error(error):
                raise
            yield self._step_failed(subject, error)
            return None
        logits = torch.cat([run.logits for run in runs])
        if problem := describe_invalid(logits):
            hint = "run `weights` to check the files, and `compute` to check the device"
            if self.model.dtype == torch.float16:
                hint += "; some models overflow float16: try `dtype: bfloat16`"
            yield Finding("batch_decode.bad_logits", subject=subject, message=problem, hint=hint)
            return None
        return Decoded(logits, [seconds for run in runs for seconds in run.step_seconds])

    def _step_failed(self, subject: str, error: Exception) -> Finding:
        other_cause = self._other_cause(error)
        hint = "run `compute` and `graph_ops` here to find the operation that fails"
        return Finding(
            "batch_decode.step_failed",
            severity="error" if other_cause else "fail",
            subject=subject,
            message=describe_error(error),
            hint=f"{other_cause}; else {hint}" if other_cause else hint,
        )

    def _other_cause(self, error: Exception) -> str | None:
        """Why a step may fail here although the node would serve the model."""
        if isinstance(error, ImportError):
            return "install the library that it names"
        if getattr(self.plan.config, "quantization_config", None):
            return "transformers may lack kernels for this quantization, unlike a server"
        if self.layers < self.plan.layers:
            return f"it may need more than its first {self.layers} layers"
        return None

    def _agrees(self, batched: Tensor, single: Tensor) -> Generator[Observation, None, bool]:
        sequence, distance = worst_sequence(batched, single, self.plan.has_experts)
        allowed = TOLERANCE[self.model.dtype] if self.tolerance is None else self.tolerance
        yield self.device.measurement("difference", distance, Unit.RATIO, batch=str(len(batched)))
        if distance > allowed:
            yield Finding(
                "batch_decode.mismatch",
                subject=self._subject(len(batched)),
                message=f"the logits of sequence {sequence} differ from its unbatched ones by "
                f"{distance:.1%} of their spread; {allowed:.1%} is allowed",
                hint="if it passes with `dtype: float32` this is rounding, so raise `tolerance`; "
                "if not, a batched kernel is wrong: run `graph_ops`",
            )
        return distance <= allowed

"""Checks logits for invalid values, and compares batched logits with single ones."""

from __future__ import annotations

import math

import torch
from torch import Tensor

# Batching changes the order of sums, so healthy logits differ by rounding, through every layer.
# The logits of unrelated sequences differ by about 1.
TOLERANCE = {torch.float32: 0.01, torch.float16: 0.1, torch.bfloat16: 0.2}
# One step may differ this many times more, from rounding. A wrong kernel changes most steps.
_ONE_STEP_FACTOR = 3
# Models mask tokens with -inf or the type's lowest value.
_MASKED = -1e4


def describe_invalid(logits: Tensor) -> str | None:
    """Describe what makes these logits invalid for any model. None if they are valid."""
    if bad := int((logits.isnan() | logits.isposinf()).sum()):
        return f"{bad:,} of {logits.numel():,} logits are NaN or infinite; none should be"
    if (logits.amax(-1) == logits.amin(-1)).any():
        return "a step gave every token the same logit"
    return None


def distances(batched: Tensor, single: Tensor) -> Tensor:
    """By sequence and step: the norm of the difference, divided by that of the single logits."""
    counted = (single > _MASKED) | (batched > _MASKED)

    def centred(logits: Tensor) -> Tensor:
        # Adding a constant changes no probability, and some models' logits sit far from zero.
        values = logits.float().clamp(min=_MASKED) * counted
        return (values - values.sum(-1, keepdim=True) / counted.sum(-1, keepdim=True)) * counted

    expected = centred(single)
    # Far from zero, one unit in the last place of a half-precision logit is large.
    last_place = single.float().clamp(min=_MASKED).abs() * torch.finfo(single.dtype).eps
    excess = ((centred(batched) - expected).abs() - last_place).clamp(min=0)
    ratios: Tensor = excess.norm(dim=-1) / expected.norm(dim=-1)
    return ratios.nan_to_num(nan=math.inf).clamp(max=1e6)


def worst_sequence(batched: Tensor, single: Tensor, has_experts: bool) -> tuple[int, float]:
    """The sequence that differs most, and by how much: its median step, or a third of its worst.

    In a mixture of experts, rounding may pick another expert at one step. That can change the
    logits by any amount, so only the median counts there.
    """
    rows = [distances(ours, theirs) for ours, theirs in zip(batched, single, strict=True)]
    sizes = [
        max(float(row.median()), 0.0 if has_experts else float(row.max()) / _ONE_STEP_FACTOR)
        for row in rows
    ]
    return sizes.index(max(sizes)), max(sizes)

"""Judges logits: on their own, and a batch's against those of its sequences decoded alone."""

from __future__ import annotations

import math

import torch
from torch import Tensor

# Batching changes the order of sums, so healthy logits differ by rounding, through every layer.
# The logits of unrelated sequences differ by about 1.
TOLERANCE = {torch.float32: 0.01, torch.float16: 0.1, torch.bfloat16: 0.2}
# Rounding now and then moves one step further than the rest; a wrong kernel moves most of them.
_ONE_STEP_ALLOWANCE = 3
# Models rule tokens out with -inf or the type's least value.
_RULED_OUT = -1e4


def defect(logits: Tensor) -> str | None:
    """Say why no model could have meant these logits."""
    if bad := int((logits.isnan() | logits.isposinf()).sum()):
        return f"{bad:,} of {logits.numel():,} logits are NaN or infinite; none should be"
    if (logits.amax(-1) == logits.amin(-1)).any():
        return "a step gave every token the same logit"
    return None


def distances(batched: Tensor, single: Tensor) -> Tensor:
    """By sequence and step: the size of the difference, over the spread of the single logits."""
    counted = (single > _RULED_OUT) | (batched > _RULED_OUT)

    def centred(logits: Tensor) -> Tensor:
        # Adding a constant changes no probability, and some models' logits sit far from zero.
        values = logits.float().clamp(min=_RULED_OUT) * counted
        return (values - values.sum(-1, keepdim=True) / counted.sum(-1, keepdim=True)) * counted

    expected = centred(single)
    # Far from zero, the last place of a half-precision logit is itself a large step.
    last_place = single.float().clamp(min=_RULED_OUT).abs() * torch.finfo(single.dtype).eps
    excess = ((centred(batched) - expected).abs() - last_place).clamp(min=0)
    ratios: Tensor = excess.norm(dim=-1) / expected.norm(dim=-1)
    return ratios.nan_to_num(nan=math.inf).clamp(max=1e6)


def worst_sequence(batched: Tensor, single: Tensor, routed: bool) -> tuple[int, float]:
    """The sequence that differs most, and by how much: its median step, or a third of its worst.

    In a mixture of experts, rounding may pick another expert at one step and move its logits any
    distance, so only the median counts there.
    """
    rows = [distances(ours, theirs) for ours, theirs in zip(batched, single, strict=True)]
    sizes = [
        max(float(row.median()), 0.0 if routed else float(row.max()) / _ONE_STEP_ALLOWANCE)
        for row in rows
    ]
    return sizes.index(max(sizes)), max(sizes)

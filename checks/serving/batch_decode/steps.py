"""Decodes seeded tokens with a KV cache, timing each step and keeping its logits."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fleetcheck.checks.lib.devices.selection import Device
from fleetcheck.checks.observations import NotApplicableError
from fleetcheck.checks.serving._language_model.caches import KV_CACHE_NAMES, cache_keyword, cache_of

PROMPT_TOKENS = 16


@dataclass(frozen=True)
class Decoded:
    # By sequence, step and token, on the CPU.
    logits: Tensor
    step_seconds: list[float]


def seeded_tokens(sequences: int, steps: int, vocabulary: int) -> Tensor:
    """Different tokens for each sequence, so that a leak between rows is noticed.

    The model's own predictions are not fed back. After one near tie, healthy runs would diverge.
    """
    generator = torch.Generator().manual_seed(0)
    # Special and untrained tokens lie at the two ends of a vocabulary.
    low, high = vocabulary // 16, max(vocabulary // 4, 2)
    return torch.randint(low, high, (sequences, PROMPT_TOKENS + steps), generator=generator)


@torch.inference_mode()
def decode(model: Any, tokens: Tensor, device: Device) -> Decoded:
    """Read the prompts, then take one step for each further token, all sequences in one call."""
    tokens = tokens.to(device.name)
    keyword = cache_keyword(model)
    output = model(input_ids=tokens[:, :PROMPT_TOKENS], use_cache=True)
    logits, seconds = [], []
    for column in tokens.T[PROMPT_TOKENS:, :, None].contiguous():
        if (cache := cache_of(output, KV_CACHE_NAMES)) is None:
            raise NotApplicableError(f"{type(model).__name__} keeps no KV cache")
        device.synchronize()
        started = time.perf_counter()
        output = model(input_ids=column, use_cache=True, **{keyword: cache})
        device.synchronize()
        seconds.append(time.perf_counter() - started)
        logits.append(output.logits[:, -1])
    return Decoded(torch.stack(logits, dim=1).cpu(), seconds)

"""Decodes seeded tokens with a KV cache, timing each step and keeping its logits."""

from __future__ import annotations

import inspect
import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fleetcheck.checks.compute.devices import Device

PROMPT_TOKENS = 16
# transformers renamed it during version 5; models' own code keeps the old name.
_CACHE_NAMES = ("cache", "past_key_values")


class NoCacheError(Exception):
    """The model keeps no KV cache."""


@dataclass(frozen=True)
class Decoded:
    # By sequence, step and token, on the CPU.
    logits: Tensor
    step_seconds: list[float]


def seeded_tokens(sequences: int, steps: int, vocabulary: int) -> Tensor:
    """Different tokens for each sequence, so that rows which leak into each other show.

    They are fed whatever the model predicts: one near tie would otherwise part two healthy runs.
    """
    generator = torch.Generator().manual_seed(0)
    # Special and untrained tokens lie at the two ends of a vocabulary.
    low, high = vocabulary // 16, max(vocabulary // 4, 2)
    return torch.randint(low, high, (sequences, PROMPT_TOKENS + steps), generator=generator)


@torch.inference_mode()
def decode(model: Any, tokens: Tensor, device: Device) -> Decoded:
    """Read the prompts, then take one step for each further token, all sequences in one call."""
    tokens = tokens.to(device.name)
    # `forward` swallows unknown keywords, so the wrong name would decode without the cache.
    accepted = inspect.signature(model.forward).parameters
    keyword = next((name for name in _CACHE_NAMES if name in accepted), _CACHE_NAMES[-1])
    output = model(input_ids=tokens[:, :PROMPT_TOKENS], use_cache=True)
    logits, seconds = [], []
    for column in tokens.T[PROMPT_TOKENS:, :, None].contiguous():
        cache = {keyword: _cache_of(output)}
        device.synchronize()
        started = time.perf_counter()
        output = model(input_ids=column, use_cache=True, **cache)
        device.synchronize()
        seconds.append(time.perf_counter() - started)
        logits.append(output.logits[:, -1])
    return Decoded(torch.stack(logits, dim=1).cpu(), seconds)


def _cache_of(output: Any) -> Any:
    for name in _CACHE_NAMES:
        if (cache := getattr(output, name, None)) is not None:
            return cache
    raise NoCacheError

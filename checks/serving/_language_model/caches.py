"""Hands a model's cache from one forward pass to the next, under the name that each side uses."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

# transformers renamed it during version 5. It renames the output of a model's own code too, while
# that code's `forward` keeps the old name.
KV_CACHE_NAMES = ("cache", "past_key_values")
# With those of recurrent models.
CACHE_NAMES = (*KV_CACHE_NAMES, "cache_params", "state")


def cache_of(output: Any, names: Sequence[str]) -> Any:
    """The cache in a forward pass's output, or None."""
    caches = (getattr(output, name, None) for name in names)
    return next((cache for cache in caches if cache is not None), None)


def cache_keyword(model: Any) -> str:
    """`forward` swallows unknown keywords, so the wrong name would run without the cache."""
    accepted = inspect.signature(model.forward).parameters
    return next((name for name in CACHE_NAMES if name in accepted), "past_key_values")

"""Tells the layers for multi-token prediction, which are stored with a model but not part of it."""

from __future__ import annotations

import re

from fleetcheck.checks.lib.formats.config import Settings, nested_items

_SPARE = re.compile("nextn|mtp")
_BLOCK = re.compile(r"(?:(?:model|language_model)\.)*layers\.([0-9]{1,9})\.")


class SpareLayers:
    """They have a name of their own, or are numbered after the model's layers."""

    def __init__(self, settings: Settings) -> None:
        text = settings.get("text_config")
        layers = (text if isinstance(text, dict) else settings).get("num_hidden_layers")
        declared = [value for key, value in nested_items(settings) if value and _SPARE.search(key)]
        count = max((value if isinstance(value, int) else 1 for value in declared), default=0)
        self._numbers = range(layers, layers + count) if type(layers) is int else range(0)

    def holds(self, name: str) -> bool:
        match = _BLOCK.match(name)
        return bool(_SPARE.search(name) or (match and int(match[1]) in self._numbers))

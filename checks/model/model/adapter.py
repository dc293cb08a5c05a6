"""Checks a PEFT adapter by itself: each LoRA matrix has its partner, at the configured rank."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from fleetcheck.checks.lib.formats.config import Settings
from fleetcheck.checks.lib.formats.model_faults import fault
from fleetcheck.checks.lib.formats.weight_sets import WeightSet
from fleetcheck.checks.observations import Finding

ADAPTER_CONFIG = "adapter_config.json"
_LORA_MATRIX = re.compile(r"(.*\.lora_(?:embedding_)?)([AB])((?:\.\w+)?\.weight|)")


def adapter_faults(settings: Settings, sets: Sequence[WeightSet]) -> Iterator[Finding]:
    shapes = {t.name: t.shape for weights in sets if weights.intact for t in weights.tensors}
    uniform = settings.get("peft_type") == "LORA" and not (
        settings.get("rank_pattern") or settings.get("target_parameters")
    )
    if shapes and settings.get("peft_type") == "LORA" and not any("lora" in n for n in shapes):
        message = f"holds no LoRA matrix, but {ADAPTER_CONFIG} says that it is a LoRA adapter"
        yield fault("missing_tensor", sets[0].name, message, "save the adapter again")
    for name, shape in shapes.items():
        match = _LORA_MATRIX.fullmatch(name)
        if match is None:
            continue
        partner = f"{match[1]}{'B' if match[2] == 'A' else 'A'}{match[3]}"
        if partner not in shapes:
            yield fault(
                "missing_tensor", partner, "is missing, but the other matrix of its pair exists"
            )
        rank = shape[match[2] == "B"] if len(shape) > 1 else 0
        if uniform and type(settings.get("r")) is int and rank != settings["r"]:
            message = f"is {list(shape)}, but {ADAPTER_CONFIG} gives it the rank {settings['r']}"
            yield fault("wrong_shape", name, message)

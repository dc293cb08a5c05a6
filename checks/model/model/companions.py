"""Compares quantized layers with each other, which works for any quantization method.

A companion is a tensor that is stored with a quantized weight: a scale, zero point or index.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from fleetcheck.checks.lib.formats.model_faults import fault
from fleetcheck.checks.lib.formats.tensors import Tensor
from fleetcheck.checks.lib.text import counted
from fleetcheck.checks.observations import Finding, Severity

REQUANTIZE = "the weights and quantization_config disagree: copy or quantize the model again"
_STORED = ("weight", "qweight", "weight_packed")
_NUMBER = re.compile(r"[0-9]+")
# No weight can be read without these. Others have defaults, or may differ from layer to layer.
_ESSENTIAL = re.compile(r"weight_scale(_inv|_2)?|scales?|scale_weight|qzeros|weight\..*")


def is_companion(name: str, weight: str = "weight") -> bool:
    if weight != "weight":
        return name.startswith(weight) and not name.endswith("bias")
    marks = ("weight", "scale", "zero", "g_idx", "SCB", "biases")
    return any(mark in name for mark in marks)


def missing_companions(modules: Mapping[str, Mapping[str, Tensor]]) -> Iterator[Finding]:
    """Find layers that lack a companion which most layers of the same role and storage have."""
    roles: dict[object, dict[str, frozenset[str]]] = defaultdict(dict)
    for name, parts in modules.items():
        stored = next((parts[part] for part in _STORED if part in parts), None)
        if stored is not None and stored.dtype.startswith(("F8", "F4", "I", "U")):
            role = (_NUMBER.sub("*", name), stored.dtype, stored.shape)
            roles[role][name] = frozenset(filter(is_companion, parts))
    for layers in roles.values():
        ((usual, peers),) = Counter(layers.values()).most_common(1)
        for name, present in layers.items():
            if present < usual and 2 * peers > len(layers):
                for part in sorted(usual - present):
                    message = f"is absent, though {counted(peers, 'similar layer')} have one"
                    severity: Severity = "fail" if _ESSENTIAL.fullmatch(part) else "warn"
                    yield fault("quantization", f"{name}.{part}", message, REQUANTIZE, severity)

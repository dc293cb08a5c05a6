"""Compares the experts of a layer with each other, because a loader only stacks what it finds."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from fleetcheck.checks.lib.formats.model_faults import fault
from fleetcheck.checks.model.model.loading import Shape, Shapes
from fleetcheck.checks.observations import Finding

_EXPERT = re.compile(r"(.*\bexperts\.)([0-9]{1,6})\.(.+)")


def expert_prefix(name: str) -> str | None:
    """`layers.3.mlp.experts.`, for a tensor of one numbered expert."""
    match = _EXPERT.fullmatch(name)
    return match[1] if match else None


def _experts_by_prefix(shapes: Shapes) -> dict[str, dict[int, dict[str, Shape]]]:
    layers: dict[str, dict[int, dict[str, Shape]]] = defaultdict(lambda: defaultdict(dict))
    for name, shape in shapes.items():
        if "experts." in name and (match := _EXPERT.fullmatch(name)):
            layers[match[1]][int(match[2])][match[3]] = shape
    return layers


def expert_faults(shapes: Shapes, suspects: Iterable[str]) -> Iterator[tuple[str, Finding]]:
    """Yield each finding with its prefix. Experts must be identical in shape only in `suspects`."""
    layers, suspects = _experts_by_prefix(shapes), set(suspects)
    sizes = Counter(len(experts) for experts in layers.values())
    usual = max(sizes, key=lambda size: (sizes[size], size), default=0)
    for prefix, experts in layers.items():
        count = max(len(experts), usual if prefix in suspects else 0)
        for number in sorted(set(range(count)) - experts.keys()):
            names = ", ".join(f"{prefix}{number}.{part}" for part in sorted(experts[min(experts)]))
            message = f"this expert is absent, though the layer has {len(experts)} others: {names}"
            yield prefix, fault("missing_tensor", f"{prefix}{number}", message)
        if prefix in suspects:
            yield from ((prefix, finding) for finding in _compare_experts(prefix, experts))


def _compare_experts(prefix: str, experts: dict[int, dict[str, Shape]]) -> Iterator[Finding]:
    for part in sorted({part for parts in experts.values() for part in parts}):
        counts = Counter(parts[part] for parts in experts.values() if part in parts)
        ((usual, peers),) = counts.most_common(1)
        for number, parts in sorted(experts.items()):
            name = f"{prefix}{number}.{part}"
            if part not in parts:
                yield fault("missing_tensor", name, "is absent, though other experts have it")
            elif parts[part] != usual and peers > counts[parts[part]]:
                message = f"is {list(parts[part])}, but {list(usual)} in the other experts"
                yield fault("wrong_shape", name, message)

"""Holds the experts of a layer against each other, since a loader only stacks what it finds."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from fleetcheck.checks.lib.formats.model_faults import fault
from fleetcheck.checks.model.model.loading import Shape, Shapes
from fleetcheck.checks.observations import Finding

_EXPERT = re.compile(r"(.*\bexperts\.)([0-9]{1,6})\.(.+)")


def bank_of(name: str) -> str | None:
    """`layers.3.mlp.experts.`, for a tensor of one numbered expert."""
    match = _EXPERT.fullmatch(name)
    return match[1] if match else None


def _banks(shapes: Shapes) -> dict[str, dict[int, dict[str, Shape]]]:
    banks: dict[str, dict[int, dict[str, Shape]]] = defaultdict(lambda: defaultdict(dict))
    for name, shape in shapes.items():
        if "experts." in name and (match := _EXPERT.fullmatch(name)):
            banks[match[1]][int(match[2])][match[3]] = shape
    return banks


def expert_faults(shapes: Shapes, suspects: Iterable[str]) -> Iterator[tuple[str, Finding]]:
    """Give each finding with its bank. Only in `suspects` must all experts be alike."""
    banks, suspects = _banks(shapes), set(suspects)
    sizes = Counter(len(experts) for experts in banks.values())
    usual = max(sizes, key=lambda size: (sizes[size], size), default=0)
    for bank, experts in banks.items():
        count = max(len(experts), usual if bank in suspects else 0)
        for number in sorted(set(range(count)) - experts.keys()):
            whole = ", ".join(f"{bank}{number}.{part}" for part in sorted(experts[min(experts)]))
            message = f"this expert is absent, though the layer has {len(experts)} others: {whole}"
            yield bank, fault("missing_tensor", f"{bank}{number}", message)
        if bank in suspects:
            yield from ((bank, finding) for finding in _odd_ones(bank, experts))


def _odd_ones(bank: str, experts: dict[int, dict[str, Shape]]) -> Iterator[Finding]:
    for part in sorted({part for parts in experts.values() for part in parts}):
        held = Counter(parts[part] for parts in experts.values() if part in parts)
        ((usual, peers),) = held.most_common(1)
        for number, parts in sorted(experts.items()):
            name = f"{bank}{number}.{part}"
            if part not in parts:
                yield fault("missing_tensor", name, "is absent, though other experts have it")
            elif parts[part] != usual and peers > held[parts[part]]:
                message = f"is {list(parts[part])}, but {list(usual)} in the other experts"
                yield fault("wrong_shape", name, message)

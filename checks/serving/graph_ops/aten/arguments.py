"""Writes an operator's arguments as plain data, and reads them back."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fleetcheck.checks.serving.graph_ops.records import Tensor

_CONSTANTS = {"dtype": torch.dtype, "layout": torch.layout, "memory_format": torch.memory_format}


def short_name(constant: object) -> str:
    return str(constant).removeprefix("torch.")


def describe(tensor: torch.Tensor) -> Tensor:
    return Tensor(short_name(tensor.dtype), tuple(tensor.shape), tuple(tensor.stride()))


def by_name(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    names = [argument.name for argument in operator._schema.arguments]
    given = {**dict(zip(names, args, strict=False)), **kwargs}
    return {name: _encode(given[name]) for name in names if name in given}


def _encode(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return describe(value)
    if isinstance(value, (list, tuple)):
        return list(map(_encode, value))
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if isinstance(value, torch.device):
        # Whichever device the operation is replayed on.
        return {"device": "any"}
    for tag, kind in _CONSTANTS.items():
        if isinstance(value, kind):
            return {tag: short_name(value)}
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    raise TypeError(f"an argument of type {type(value).__name__} cannot be stored")


def constant(tag: str, name: str) -> Any:
    """A dtype, layout or memory format. Raises LookupError if this torch has none of that name."""
    value = vars(torch).get(name)
    if not isinstance(value, _CONSTANTS[tag]):
        raise LookupError(f"{tag} {name}")
    return value


def decode(value: Any, device: str, dtype_for: Callable[[torch.dtype], torch.dtype]) -> Any:
    """Read any argument that holds no tensor."""
    if isinstance(value, list):
        return [decode(item, device, dtype_for) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, name),) = value.items()
    if tag == "device":
        return torch.device(device)
    if tag == "float":
        return float(name)
    return dtype_for(constant(tag, name)) if tag == "dtype" else constant(tag, name)

"""How a group inherits keys from the top level, and a check from its group.

By default the inner value replaces the outer one. A field declared with `metadata=COMBINED` keeps
both: lists are joined, mappings are merged, and a nested section inherits key by key.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from fleetcheck.coordinator.spec.declarations import keys_of

COMBINED = {"combined": True}


def values_of(section: object, cls: type) -> dict[str, Any]:
    """The section's value for each field of `cls`."""
    return {field.name: getattr(section, field.name) for field in fields(cls)}


def inherit(cls: type, outer: object, inner: object, given: Mapping[str, Any]) -> dict[str, Any]:
    """The value of each field of `cls`. `given` is the spec data that `inner` was built from."""
    values = {}
    for key in keys_of(cls).values():
        inherited, own = getattr(outer, key.field.name), getattr(inner, key.field.name)
        if key.name not in given:
            value = inherited
        elif not key.field.metadata.get("combined"):
            value = own
        elif is_dataclass(section := type(own)):
            value = section(**inherit(section, inherited, own, given[key.name]))
        else:
            value = inherited | own if isinstance(own, dict) else inherited + own
        values[key.field.name] = value
    return values

"""The spec's JSON Schema, for editors."""

from __future__ import annotations

from fleetcheck.checks.registry import builtin_kind, kind_names
from fleetcheck.coordinator.spec.declarations import Schema, Section
from fleetcheck.coordinator.spec.keys import VERSION, CheckKeys, GroupKeys, SpecKeys


def _section(cls: type, **overrides: Schema) -> Schema:
    schema = Section(cls).schema()
    keys = schema["properties"]
    for name, override in overrides.items():
        keys[name] = {"description": keys[name]["description"], **override}
    return schema


def _check() -> Schema:
    users_kind = {"type": "string", "pattern": r"^[\w.]+:\w+$|\$\{"}
    common = _section(CheckKeys, check={"anyOf": [{"enum": sorted(kind_names())}, users_kind]})
    by_kind = []
    for name in sorted(kind_names()):
        options = _section(builtin_kind(name))
        options["properties"] |= dict.fromkeys(common["properties"], True)
        is_kind = {"properties": {"check": {"const": name}}, "required": ["check"]}
        by_kind.append({"if": is_kind, "then": options})
    return {**common, "additionalProperties": True, "allOf": by_kind}


def spec_schema() -> Schema:
    checks = {"type": ["array", "null"], "items": {"$ref": "#/$defs/check"}}
    group = {"anyOf": [{"$ref": "#/$defs/group"}, {"type": "null"}]}
    groups = {"type": ["object", "null"], "additionalProperties": group}
    version = {"enum": [VERSION, str(VERSION)]}
    return {
        "title": f"fleetcheck spec, version {VERSION}",
        **_section(SpecKeys, checks=checks, groups=groups, version=version),
        "$defs": {"group": _section(GroupKeys, checks=checks), "check": _check()},
    }

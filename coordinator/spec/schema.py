"""The JSON Schemas of spec and report. `python -m fleetcheck.coordinator.spec.schema FOLDER`."""

from __future__ import annotations

import dataclasses
import json
import sys
from collections.abc import Mapping
from enum import Enum
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from fleetcheck.checks.registry import builtin_kind, kind_names
from fleetcheck.checks.units import Parsed
from fleetcheck.coordinator.report.model import SCHEMA, report_adapter
from fleetcheck.coordinator.spec import catalog
from fleetcheck.coordinator.spec.keys import VERSION, CheckKeys, GroupKeys, SpecKeys

Schema = dict[str, Any]

_DIALECT = "https://json-schema.org/draft/2020-12/schema"
# fleetcheck reads every scalar as text, but an editor's YAML parser gives them types.
_SCALAR = {"type": ["string", "number", "boolean"]}
_VARIABLE = {"type": "string", "pattern": r"\$\{"}
_WRITTEN: dict[Any, Schema] = {
    int: {"type": ["integer", "string"], "pattern": r"^[+-]?[0-9_]+$|\$\{"},
    float: {"type": ["number", "string"], "pattern": r"^[+-]?[0-9._]+([eE][+-]?[0-9]+)?$|\$\{"},
    bool: {"type": ["boolean", "string"], "pattern": r"^(true|false|yes|no|on|off)$|\$\{"},
    Path: {"type": "string", "minLength": 1},
    str: _SCALAR,
    NoneType: {"type": "null"},
    Any: {},
}


def _reference(name: str) -> Schema:
    return {"$ref": f"#/$defs/{name}"}


def _value(hint: Any) -> Schema:
    origin, members = get_origin(hint), get_args(hint)
    if origin is Annotated:
        if not any(isinstance(member, Parsed) for member in members):
            return _value(members[0])
        listed = any(get_origin(member) is tuple for member in get_args(members[0]))
        return {"type": ["string", "number", *["array"] * listed]}
    if origin in (Union, UnionType):
        return {"anyOf": [_value(member) for member in members]}
    if origin is Literal or (isinstance(hint, type) and issubclass(hint, Enum)):
        choices = list(members) or [member.value for member in hint]
        # YAML 1.1 reads `off` as false.
        return {"anyOf": [{"enum": choices + [False] * ("off" in choices)}, _VARIABLE]}
    if origin in (tuple, list):
        item = _value(members[0])
        return {"anyOf": [{"type": "array", "items": item}, item]}
    if origin in (dict, Mapping):
        return {"type": "object", "additionalProperties": _value(members[1])}
    return _WRITTEN[hint] if hint in _WRITTEN else _form(hint)


def _key(hint: Any) -> Schema:
    """A key is left out rather than set to null."""
    if get_origin(hint) not in (Union, UnionType):
        return _value(hint)
    choices = [_value(member) for member in get_args(hint) if member is not NoneType]
    return choices[0] if len(choices) == 1 else {"anyOf": choices}


def _form(form: type, **overrides: Schema) -> Schema:
    hints = get_type_hints(form, include_extras=True)
    keys = list(zip(dataclasses.fields(form), catalog.options(form), strict=True))
    return {
        "description": catalog.purpose(form),
        "type": "object",
        "properties": {
            key.name: {"description": key.doc, **(overrides.get(key.name) or _key(hints[f.name]))}
            for f, key in keys
        },
        "required": [key.name for _, key in keys if key.default == "required"],
        "additionalProperties": False,
    }


def _check() -> Schema:
    own = {"type": "string", "pattern": r"^[\w.]+:\w+$|\$\{"}
    common = _form(CheckKeys, check={"anyOf": [{"enum": sorted(kind_names())}, own]})
    by_kind = []
    for name in sorted(kind_names()):
        options = _form(builtin_kind(name))
        options["properties"] |= dict.fromkeys(common["properties"], True)
        is_kind = {"properties": {"check": {"const": name}}, "required": ["check"]}
        by_kind.append({"if": is_kind, "then": options})
    return {**common, "additionalProperties": True, "allOf": by_kind}


def spec_schema() -> Schema:
    checks = {"type": ["array", "null"], "items": _reference("check")}
    group = {"anyOf": [_reference("group"), {"type": "null"}]}
    groups = {"type": ["object", "null"], "additionalProperties": group}
    version = {"enum": [VERSION, str(VERSION)]}
    return {
        "$schema": _DIALECT,
        "title": f"fleetcheck spec, version {VERSION}",
        **_form(SpecKeys, checks=checks, groups=groups, version=version),
        "$defs": {"group": _form(GroupKeys, checks=checks), "check": _check()},
    }


def _bare(schema: Any) -> Any:
    """Without what varies from one release of pydantic to the next."""
    if not isinstance(schema, dict):
        return [_bare(item) for item in schema] if isinstance(schema, list) else schema
    return {
        key: _bare(value)
        for key, value in sorted(schema.items())
        if key not in ("title", "default") and (key, value) != ("additionalProperties", True)
    }


def report_schema() -> Schema:
    schema: Schema = _bare(report_adapter().json_schema())
    schema["properties"]["schema"] = {"const": SCHEMA}
    schema["required"] += ["schema", "groups", "nodes"]
    return {"$schema": _DIALECT, "title": f"fleetcheck report, schema {SCHEMA}", **schema}


def schema_files() -> dict[str, str]:
    schemas = {"spec.schema.json": spec_schema(), "report.schema.json": report_schema()}
    return {name: json.dumps(schema, indent=1) + "\n" for name, schema in schemas.items()}


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("usage: python -m fleetcheck.coordinator.spec.schema FOLDER")
    for file, text in schema_files().items():
        Path(sys.argv[1], file).write_text(text, encoding="utf-8")

"""Builds a dataclass from spec data with pydantic, and words its complaints for people."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from fleetcheck.coordinator.errors import did_you_mean
from fleetcheck.coordinator.spec.problems import Problems, Where

T = TypeVar("T")

_EXPECTED = {
    "bool": "true or false",
    "int": "a whole number",
    "float": "a number",
    "string": "a single value",
    "path": "a path",
    "tuple": "a list",
    "list": "a list",
    "dict": "a mapping (`key: value`)",
    "dataclass": "a mapping (`key: value`)",
}


@cache
def keys_of(form: type) -> dict[str, Any]:
    """A dataclass's keys as a spec writes them, with their types."""
    hints = get_type_hints(form)
    return {f.metadata.get("alias", f.name): hints[f.name] for f in dataclasses.fields(form)}


@cache
def adapter(form: type) -> TypeAdapter[Any]:
    return TypeAdapter(form)


def build(
    form: type[T], data: Any, where: Where, problems: Problems, also: Iterable[str] = ()
) -> T | None:
    """Returns None if it cannot be built. `also` lists more keys to suggest for a misspelt one."""
    prepared = _prepare(form, data, where, problems, tuple(also))
    try:
        built: T = adapter(cast(type, form)).validate_python(prepared)
    except ValidationError as error:
        told: set[Where] = set()
        for detail in error.errors():
            # A union complains once for each of its members.
            if (place := _place(where, data, detail)) not in told:
                told.add(place)
                problems.add(place, _reword(place, detail))
        return None
    return built


def _prepare(hint: Any, data: Any, where: Where, problems: Problems, also: tuple[str, ...]) -> Any:
    """Do what pydantic will not: suggest keys, take one value for a list, refuse blanks."""
    members = [member for member in get_args(hint) if member is not NoneType]
    origin = get_origin(hint)
    if origin in (Union, UnionType):
        if len(members) == 1 and data is not None:
            return _prepare(members[0], data, where, problems, ())
    elif origin in (tuple, list) and data is not None:
        items = data if isinstance(data, list) else [data]
        return [_prepare(members[0], v, (*where, i), problems, ()) for i, v in enumerate(items)]
    elif origin in (dict, Mapping) and isinstance(data, dict):
        return {k: _prepare(members[1], v, (*where, k), problems, ()) for k, v in data.items()}
    elif isinstance(hint, type) and hasattr(hint, "__pydantic_config__") and isinstance(data, dict):
        return _prepare_keys(hint, data, where, problems, also)
    if Path in (hint, *members) and isinstance(data, str) and not data.strip():
        problems.give_up_on(where, f"{_label(where)} is an empty path")
    if origin is Literal:
        return next((member for member in members if str(member) == data), data)
    return data


def _prepare_keys(
    form: type, data: dict[str, Any], where: Where, problems: Problems, also: tuple[str, ...]
) -> dict[str, Any]:
    keys = keys_of(form)
    prepared = {}
    for key, value in data.items():
        if key not in keys:
            nearest = did_you_mean(key, [*keys, *also])
            problems.add((*where, key), f"unknown key `{key}`{nearest}")
        elif value is None and key not in ("checks", "groups", "env"):
            problems.give_up_on((*where, key), f"`{key}` has no value")
        elif value is not None:
            prepared[key] = _prepare(keys[key], value, (*where, key), problems, ())
    return prepared


def _place(where: Where, data: Any, detail: ErrorDetails) -> Where:
    """Follow pydantic's location through the data, leaving out the names of union members."""
    for part in detail["loc"]:
        if isinstance(data, list) and isinstance(part, int) and part < len(data):
            where, data = (*where, part), data[part]
        elif isinstance(data, dict) and (part in data or detail["type"] == "missing"):
            where, data = (*where, part), data.get(part, data)
        elif isinstance(part, int):
            where = (*where, part)
    return where


def _label(where: Where) -> str:
    words = [part for part in where if isinstance(part, str)]
    return f"`{words[-1]}`" if words else "the spec"


def _reword(place: Where, detail: ErrorDetails) -> str:
    kind, given, context = detail["type"], detail["input"], detail.get("ctx", {})
    label = _label(place)
    if kind == "missing":
        return f"{label} is required"
    if kind == "value_error":
        whole_form = isinstance(given, dict)
        return str(context["error"]) if whole_form else f"{label}: {context['error']}"
    if given is None:
        return f'{label} has no value; write "" for empty text'
    if kind in ("literal_error", "enum"):
        choices = [word.strip("' ") for word in context["expected"].replace(" or ", ",").split(",")]
        return f"{label} cannot be {given!r}{did_you_mean(str(given), choices)}"
    shown = (
        "a mapping"
        if isinstance(given, dict)
        else "a list"
        if isinstance(given, list)
        else repr(given)
    )
    if expected := _EXPECTED.get(kind.partition("_")[0]):
        return f"{label} must be {expected}, not {shown}"
    return f"{label}: {detail['msg']}"

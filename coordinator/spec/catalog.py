"""Describes kinds and spec keys from their own declarations."""

from __future__ import annotations

import ast
import dataclasses
import inspect
import itertools
import textwrap
from collections.abc import Iterator
from enum import Enum
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from fleetcheck.checks.base import Check
from fleetcheck.checks.units import Parsed, Unit, show

_TYPE_NAMES = {str: "text", int: "integer", float: "number", bool: "true or false", Path: "path"}
_UNITS = {"size": Unit.BYTES, "time": Unit.SECONDS, "rate": Unit.BYTES_PER_SECOND}


@dataclasses.dataclass(frozen=True)
class Option:
    name: str
    type: str
    # `required`, a value, or empty where the option is simply off.
    default: str
    doc: str


def one_line(doc: str | None) -> str:
    return " ".join((doc or "").split())


def purpose(kind: type) -> str:
    return one_line((inspect.getdoc(kind) or "").partition("\n\n")[0])


def field_docs(form: type) -> dict[str, str]:
    """The string under each field, inherited ones too."""
    docs = {}
    for base in reversed(form.__mro__):
        if "__dataclass_fields__" not in vars(base):
            continue
        try:
            (definition,) = ast.parse(textwrap.dedent(inspect.getsource(base))).body
        except OSError:
            continue
        for above, below in itertools.pairwise(getattr(definition, "body", ())):
            match above, below:
                case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(doc))):
                    docs[name] = one_line(doc)
    return docs


def _type_name(hint: Any) -> str:
    origin, members = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return next((m.name for m in members if isinstance(m, Parsed)), _type_name(members[0]))
    if origin in (Union, UnionType):
        return " or ".join(_type_name(member) for member in members if member is not NoneType)
    if origin is Literal:
        return ", ".join(map(str, members))
    if origin in (tuple, list):
        return "list" if members[0] is Any else f"list of {_type_name(members[0])}"
    if isinstance(hint, type) and issubclass(hint, Enum):
        return ", ".join(str(member.value) for member in hint)
    return _TYPE_NAMES.get(hint, "mapping")


def _written(value: Any, type_name: str) -> str:
    if isinstance(value, (tuple, list)):
        return ", ".join(_written(item, "") for item in value)
    if isinstance(value, bool):
        return str(value).lower()
    if type_name in _UNITS and value:
        return show(value, _UNITS[type_name])
    return "" if value is None else str(value.value if isinstance(value, Enum) else value)


def options(form: type) -> Iterator[Option]:
    hints, docs = get_type_hints(form, include_extras=True), field_docs(form)
    for field in dataclasses.fields(form):
        type_name = _type_name(hints[field.name])
        if field.default is not dataclasses.MISSING:
            default = _written(field.default, type_name)
        else:
            default = "required" if field.default_factory is dataclasses.MISSING else ""
        key = field.metadata.get("alias", field.name)
        yield Option(key, type_name, default, docs.get(field.name, ""))


def declarations(kind: type[Check]) -> dict[str, dict[str, str]]:
    """What the kind can report, under headings. Empty sections are left out."""
    sections = {
        "Facts": {name: fact.doc for name, fact in kind.facts.items()},
        "Measurements": dict(kind.measurements),
        "Finding codes": dict(kind.codes),
    }
    return {heading: rows for heading, rows in sections.items() if rows}

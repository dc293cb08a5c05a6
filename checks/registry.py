"""Finds check kinds. A built-in kind is NAME.py or NAME/check.py in a subject's folder."""

from __future__ import annotations

from functools import cache
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from typing import TypeGuard

from fleetcheck.checks.base import Check

SUBJECTS = ("host", "model", "gpu", "serving")


@cache
def _modules() -> dict[str, str]:
    return {
        name: f"fleetcheck.checks.{subject}.{name}{'.check' if is_folder else ''}"
        for subject in SUBJECTS
        for _, name, is_folder in iter_modules([str(Path(__file__).parent / subject)])
        if not name.startswith("_")
    }


def kind_names() -> list[str]:
    """List the built-in kinds without importing them."""
    return list(_modules())


def builtin_kind(name: str) -> type[Check]:
    """Import one built-in kind. Raises KeyError for any other name."""
    members = vars(import_module(_modules()[name])).values()
    return next(m for m in members if is_kind(m) and getattr(m, "kind", None) == name)


def is_kind(value: object) -> TypeGuard[type[Check]]:
    # Not issubclass: in Python 3.10 `list[int]` counts as a type, and makes it raise.
    return isinstance(value, type) and Check in value.__mro__[1:]

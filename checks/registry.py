"""Finds check kinds. Each built-in kind is the file of its name in one of the subject folders."""

from __future__ import annotations

from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TypeGuard

from fleetcheck.checks.base import Check

SUBJECTS = ("host", "model", "gpu", "serving")


@cache
def _modules() -> dict[str, str]:
    return {
        file.stem: f"fleetcheck.checks.{subject}.{file.stem}"
        for subject in SUBJECTS
        for file in sorted((Path(__file__).parent / subject).glob("[a-z]*.py"))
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

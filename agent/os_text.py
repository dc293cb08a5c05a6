"""Reads arguments and environment variables as UTF-8, as specs are, whatever the locale."""

from __future__ import annotations

import os
from collections.abc import Mapping


def from_os(text: str) -> str:
    return os.fsencode(text).decode(errors="surrogateescape")


def variables_from_os(variables: Mapping[str, str]) -> dict[str, str]:
    return {from_os(name): from_os(value) for name, value in variables.items()}

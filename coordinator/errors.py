"""Errors that are shown as a message, never as a traceback."""

from __future__ import annotations

from collections.abc import Iterable
from difflib import get_close_matches


class UsageError(ValueError):
    """Bad arguments or a bad spec. Nothing ran; the command exits 2."""


class UnreachableError(Exception):
    """The cluster could not be reached or started; the command exits 3."""


def did_you_mean(word: str, valid: Iterable[str]) -> str:
    """The end of a message about an unknown word: the nearest valid one, else all if few."""
    choices = list(valid)
    by_lowercase = {choice.lower(): choice for choice in choices}
    if close := get_close_matches(word.lower(), by_lowercase, n=1):
        return f"; did you mean `{by_lowercase[close[0]]}`?"
    return f"; choose from {', '.join(choices)}" if 0 < len(choices) <= 40 else ""

"""Errors that are shown as a message, never as a traceback."""

from __future__ import annotations

from collections.abc import Iterable
from difflib import get_close_matches
from heapq import nlargest
from itertools import islice, pairwise

_MAX_CHOICES = 2000
_MAX_COMPARED = 40
_MAX_LENGTH = 100


class UsageError(ValueError):
    """Bad arguments or a bad spec. Nothing ran; the command exits 2."""


class UnreachableError(Exception):
    """The cluster could not be reached or started; the command exits 3."""


def did_you_mean(word: str, valid: Iterable[str]) -> str:
    """The end of a message about an unknown word: the nearest valid one, else all if few."""
    choices = list(islice(valid, _MAX_CHOICES))
    by_lowercase = {choice.lower()[:_MAX_LENGTH]: choice for choice in choices}
    word = word.lower()[:_MAX_LENGTH]
    # difflib is slow, so it gets only the choices with the most pairs of letters in common.
    pairs = set(pairwise(word))
    likely = nlargest(
        _MAX_COMPARED, by_lowercase, key=lambda c: len(pairs.intersection(pairwise(c)))
    )
    if close := get_close_matches(word, likely, n=1):
        return f"; did you mean `{by_lowercase[close[0]]}`?"
    return f"; choose from {', '.join(choices)}" if 0 < len(choices) <= 40 else ""

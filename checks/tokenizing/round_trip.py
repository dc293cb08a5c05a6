"""Judges whether a text survives encoding and decoding, allowing for what is lost by design."""

from __future__ import annotations

import unicodedata
from typing import Literal

from fleetcheck.checks.tokenizing.engine import Engine

# `normalized`: only case, accents or spacing changed, or what the tokenizer's normalizer changes.
# `uncovered`: the vocabulary lacks some of the characters. `changed`: by code that may mean to.
Outcome = Literal["exact", "normalized", "uncovered", "changed", "corrupted"]


def round_trip(engine: Engine, text: str) -> tuple[Outcome, str]:
    """Return the outcome, and the text that came back."""
    ids = engine.encode(text)
    back = engine.decode(ids)
    if back == text:
        return "exact", back
    meant = engine.normalized(text)
    if _folded(back) in (_folded(text), _folded(meant or text)):
        return "normalized", back
    # Without a token for the unknown, such characters are dropped.
    if engine.unknown_id in ids or not all(map(engine.encode, _letters(text))):
        return "uncovered", back
    return ("changed" if meant is None else "corrupted"), back


def _letters(text: str) -> set[str]:
    return {character for character in text if _folded(character)}


def _folded(text: str) -> str:
    plain = unicodedata.normalize("NFKD", text).casefold()
    return "".join(c for c in plain if not c.isspace() and unicodedata.category(c) != "Mn")

"""Writes facts as text, by which they are both compared and shown."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from fleetcheck.checks.units import Unit, show

ABSENT = "none"
_LONGEST = 100


def written(value: Any) -> str:
    """Write `580.159`, or for a list of like things `8 x (name=H100, memory_bytes=80 GiB)`."""
    if isinstance(value, str):
        return value or '""'
    if isinstance(value, (list, tuple)):
        runs = ((text, len(list(run))) for text, run in itertools.groupby(map(_item, value)))
        return (
            ", ".join(text if count == 1 else f"{count} x {text}" for text, count in runs) or "[]"
        )
    if isinstance(value, dict):
        return f"({', '.join(f'{key}={_member(key, value[key])}' for key in sorted(value))})"
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return str(int(value))
    return ABSENT if value is None else str(value).lower()


def _item(value: Any) -> str:
    if isinstance(value, dict):
        return written({key: member for key, member in value.items() if key != "index"})
    return f"[{written(value)}]" if isinstance(value, (list, tuple)) else written(value)


def _member(key: str, value: Any) -> str:
    # Like cards differ by the few pages that their firmware keeps.
    if key == "memory_bytes" and type(value) is int and 0 <= value < 1 << 60:
        return show(value, Unit.BYTES)
    return f"[{written(value)}]" if isinstance(value, (list, tuple)) else written(value)


def parts(name: str, value: Any) -> Iterator[tuple[str, str]]:
    """A mapping is taken key by key, as `versions.torch`, so that the key can be named."""
    if isinstance(value, dict):
        for key, member in value.items():
            yield from parts(f"{name}.{key}", member)
    else:
        yield name, written(value)


def all_parts(facts: Mapping[str, Any]) -> dict[str, str]:
    return {part: text for name, value in facts.items() for part, text in parts(name, value)}


def contrasted(*texts: str) -> list[str]:
    """Cut long texts down to where they begin to differ."""
    if max(map(len, texts)) <= _LONGEST:
        return list(texts)
    columns = zip(*texts, strict=False)
    alike = sum(1 for _ in itertools.takewhile(lambda column: len(set(column)) == 1, columns))
    start = max(alike - _LONGEST // 2, 0)
    end = start + _LONGEST
    return ["..." * bool(start) + text[start:end] + "..." * (len(text) > end) for text in texts]

"""Writes facts as text. Facts are compared by this text, and shown with it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from fleetcheck.checks.units import Unit, show

ABSENT = "none"
_MAX_LENGTH = 100


def fact_text(value: Any) -> str:
    """Write `580.159`, or for a list of equal items `8 x (name=H100, memory_bytes=80 GiB)`."""
    if isinstance(value, str):
        return value or '""'
    if isinstance(value, (list, tuple)):
        runs = ((text, len(list(run))) for text, run in itertools.groupby(map(_list_item, value)))
        return (
            ", ".join(text if count == 1 else f"{count} x {text}" for text, count in runs) or "[]"
        )
    if isinstance(value, dict):
        return f"({', '.join(f'{key}={_mapping_value(key, value[key])}' for key in sorted(value))})"
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return str(int(value))
    return ABSENT if value is None else str(value).lower()


def _list_item(value: Any) -> str:
    if isinstance(value, dict):
        return fact_text({key: member for key, member in value.items() if key != "index"})
    return _nested(value)


def _mapping_value(key: str, value: Any) -> str:
    # GPUs of one model differ by a few pages that the firmware reserves, so round it.
    if key == "memory_bytes" and type(value) is int and 0 <= value < 1 << 60:
        return show(value, Unit.BYTES)
    return _nested(value)


def _nested(value: Any) -> str:
    return f"[{fact_text(value)}]" if isinstance(value, (list, tuple)) else fact_text(value)


def flatten(name: str, value: Any) -> Iterator[tuple[str, str]]:
    """Each name and text. A mapping gives one for each key, such as `versions.torch`."""
    if isinstance(value, dict):
        for key, member in value.items():
            yield from flatten(f"{name}.{key}", member)
    else:
        yield name, fact_text(value)


def flatten_all(facts: Mapping[str, Any]) -> dict[str, str]:
    return {part: text for name, value in facts.items() for part, text in flatten(name, value)}


def shortened_to_difference(*texts: str) -> list[str]:
    """Cut long texts down to the part around their first difference."""
    if max(map(len, texts)) <= _MAX_LENGTH:
        return list(texts)
    columns = zip(*texts, strict=False)
    common = sum(1 for _ in itertools.takewhile(lambda column: len(set(column)) == 1, columns))
    start = max(common - _MAX_LENGTH // 2, 0)
    end = start + _MAX_LENGTH
    return ["..." * bool(start) + text[start:end] + "..." * (len(text) > end) for text in texts]

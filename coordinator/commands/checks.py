"""`fleetcheck checks`: lists and describes the kinds."""

from __future__ import annotations

import inspect
import shutil
import textwrap
from collections.abc import Mapping
from pathlib import Path

from fleetcheck.checks.base import Level
from fleetcheck.checks.registry import builtin_kind, kind_names
from fleetcheck.coordinator.spec import catalog
from fleetcheck.coordinator.spec.declarations import keys_of, purpose
from fleetcheck.coordinator.spec.keys import CheckKeys
from fleetcheck.coordinator.spec.kinds import find_kind


def list_kinds() -> None:
    kinds = [builtin_kind(name) for name in kind_names()]
    for level in Level:
        rows = {kind.kind: purpose(kind) for kind in kinds if kind.level is level}
        _section(f"Level {level.value}", rows)
    print("`fleetcheck checks KIND` describes one.")


def describe_kind(name: str) -> None:
    kind = find_kind(name, [Path.cwd()])
    alone = ", runs alone" if kind.benchmark else ""
    print(f"{kind.kind} (level {kind.level.value}{alone})\n\n{inspect.getdoc(kind)}\n")
    rows = {}
    for option in catalog.options(kind):
        default = (
            option.default if option.default in ("", "required") else f"default {option.default}"
        )
        rows[option.name] = f"{option.doc} ({'; '.join(filter(None, [option.type, default]))})"
    for heading, section in {"Options": rows, **catalog.declarations(kind)}.items():
        _section(heading, section)
    print(
        f"Every check also takes: {', '.join(key for key in keys_of(CheckKeys) if key != 'check')}."
    )


def _section(heading: str, rows: Mapping[str, str]) -> None:
    if not rows:
        return
    print(heading)
    width = max(map(len, rows)) + 4
    columns = max(min(shutil.get_terminal_size((100, 24)).columns, 120), width + 30)
    for name, text in rows.items():
        first = f"  {name}".ljust(width)
        print(
            textwrap.fill(text or "-", columns, initial_indent=first, subsequent_indent=" " * width)
        )
    print()

"""Reads the entries under `checks:`, and holds a group's entries against each other."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

from pydantic import PydanticUserError

from fleetcheck.agent.protocol import BUILT_PREFIX
from fleetcheck.checks.base import Check, Level
from fleetcheck.coordinator.errors import UsageError, did_you_mean
from fleetcheck.coordinator.spec.keys import CheckKeys, Process
from fleetcheck.coordinator.spec.kinds import find_kind
from fleetcheck.coordinator.spec.model import Entry
from fleetcheck.coordinator.spec.problems import Problems, Where
from fleetcheck.coordinator.spec.validation import build, keys_of


@dataclass(frozen=True)
class Written:
    """An entry as far as it could be read: a faulty one can still be named by another's `needs`."""

    where: Where
    name: str
    needs: tuple[str, ...] = ()
    keys: CheckKeys | None = None
    kind: type[Check] | None = None
    check: Check | None = None

    @property
    def level(self) -> Level | None:
        return self.keys.level or self.kind.level if self.keys and self.kind else None


def _needs(data: dict[str, Any]) -> tuple[str, ...]:
    """Read from the data itself, so that a fault in another key does not hide one in these."""
    listed = data.get("needs")
    names = listed if isinstance(listed, list) else [listed]
    if (python := str(data.get("python"))).startswith(BUILT_PREFIX):
        names = [*names, python.removeprefix(BUILT_PREFIX)]
    return tuple(dict.fromkeys(name for name in names if isinstance(name, str)))


def read_entry(data: Any, where: Where, problems: Problems, folders: Sequence[Path]) -> Written:
    if not isinstance(data, dict) or not isinstance(data.get("check"), str):
        words = list(data) if isinstance(data, dict) else [data or "KIND"]
        near = [word for word in words if "did you mean" in did_you_mean(str(word), ["check"])]
        advice = f"; did you mean `check` for `{near[0]}`?" if near else ", as in `- check: paths`"
        problems.add(where, f"each entry under `checks` names its kind with `check:`{advice}")
        return Written(where, "")
    common = keys_of(CheckKeys)
    keys = build(CheckKeys, {k: v for k, v in data.items() if k in common}, where, problems)
    try:
        kind = find_kind(data["check"], folders)
        options = {key: value for key, value in data.items() if key not in common}
        check = build(kind, options, where, problems, also=common)
    except (UsageError, PydanticUserError, NameError) as error:
        problems.add((*where, "check"), str(error))
        return Written(where, str(data.get("name") or data["check"]), _needs(data), keys)
    return Written(where, str(data.get("name") or kind.kind), _needs(data), keys, kind, check)


def check_relations(entries: Sequence[Written], problems: Problems) -> None:
    """Names are unique, and needs exist, run no later than what needs them, and form no cycle."""
    by_name: dict[str, Written] = {}
    for entry in entries:
        first = by_name.setdefault(entry.name, entry)
        if entry.name and first is not entry:
            line = problems.lines.get(first.where)
            message = f"the check on line {line} is already called `{entry.name}`"
            problems.add(entry.where, f"{message}; give one of them a `name`")
    for entry in entries:
        for name in entry.needs:
            if fault := _fault_of_need(entry, by_name.get(name), name, list(by_name)):
                problems.add((*entry.where, "needs"), fault)
    graph = {name: list(entry.needs) for name, entry in by_name.items()}
    while cycle := _a_cycle(graph):
        problems.add(
            (*by_name[cycle[0]].where, "needs"), f"`needs` form a cycle: {' -> '.join(cycle)}"
        )
        graph[cycle[0]].remove(cycle[1])


def _fault_of_need(entry: Written, need: Written | None, name: str, names: list[str]) -> str:
    if need is None:
        others = [other for other in names if other and other != entry.name]
        return f"`{entry.name}` needs `{name}`, which is no check here{did_you_mean(name, others)}"
    if entry.level and need.level and need.level.depth > entry.level.depth:
        return (
            f"`{entry.name}` (level {entry.level.value}) needs `{name}`, which runs only from "
            f"level {need.level.value}; set `level` on one of them"
        )
    if entry.keys and need.keys and need.keys.once and entry.keys.python == BUILT_PREFIX + name:
        return "" if entry.keys.once else f"`{name}` runs once, so other nodes lack its interpreter"
    return ""


def _a_cycle(graph: dict[str, list[str]]) -> list[str]:
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return list(reversed(error.args[1]))
    return []


def finish_entry(written: Written, inherited: Process) -> Entry:
    keys, check = written.keys, written.check
    assert keys
    assert check
    return Entry(
        name=written.name,
        check=check,
        level=keys.level or check.level,
        timeout=keys.timeout or check.default_timeout(),
        severity=keys.severity,
        needs=written.needs,
        limits=keys.limits,
        env={**check.default_env(), **inherited.env, **keys.env},
        python=keys.python or inherited.python,
        once=keys.once,
    )

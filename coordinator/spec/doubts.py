"""Warns about what is valid in a spec, but probably not what its writer meant."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from fleetcheck.checks.base import Check
from fleetcheck.checks.lib.mistyped_paths import path_mistake
from fleetcheck.checks.lib.text import counted, some
from fleetcheck.checks.units import WRONG_UNIT_HINT, Unit, doubt_about, parse_quantity
from fleetcheck.coordinator.errors import did_you_mean
from fleetcheck.coordinator.spec.entries import ParsedEntry
from fleetcheck.coordinator.spec.keys import ProcessKeys
from fleetcheck.coordinator.spec.model import Group
from fleetcheck.coordinator.spec.node_patterns import exact_names, inclusions, is_exact, matcher
from fleetcheck.coordinator.spec.problems import Problems, Where

# The measurements of built-in kinds whose values are far too large for a bare number.
_LARGE_MEASUREMENTS = {
    Unit.FLOPS: "gemm.throughput burn.throughput",
    Unit.HERTZ: "gpu_health.clock",
    Unit.BYTES_PER_SECOND: "memory.bandwidth transfer.bandwidth collective.bus_bandwidth "
    "network.bus_bandwidth disk.read digest.read weights.read",
    Unit.BYTES: "gpus.memory gpus.free paths.free memory.tested checkpoint.size fit.weights "
    "fit.kv_cache fit.capacity digest.hashed disk.sampled weights.scanned",
}
KNOWN_UNITS = {name: unit for unit, names in _LARGE_MEASUREMENTS.items() for name in names.split()}

_STOPS_ON_ERROR = re.compile(r"\bset\s+(?:[-+]\w+\s+(?:\w+\s+)?){0,9}-[a-z]*(?:e|o\s+errexit)")
# A line break inside one of these does not end a command: a here-document, a comment, quoted
# text, a continued line. Nor does it matter after a command that handles its own failure.
_NOT_A_COMMAND_END = re.compile(
    r"""<<-?[ ]*["']?(\w+)["']?.*?(?:\n\s*\1$|\Z)|(?<!\S)\#[^\n]*|'[^']*'|"(?:[^"\\]|\\.)*"|\\."""
    r"|(?:&&|\|)[ ]*\n|\|\|[ ]*exit\b[^\n]*\n",
    re.DOTALL | re.MULTILINE,
)


def warn_about_entry(entry: ParsedEntry, problems: Problems) -> None:
    check = entry.check
    assert check
    assert entry.keys
    for where, message, hint in _limit_doubts(check, entry.data.get("limits", {})):
        problems.warn((*entry.where, "limits", *where), message, hint)
    if entry.keys.once and check.paired:
        message = f"`once` has no effect on {check.kind}: it tests each node with a partner"
        problems.warn((*entry.where, "once"), message, "remove `once`")
    warn_about_python(entry.keys, entry.where, problems)
    script = entry.data.get("run") if entry.data["check"] == "command" else None
    if isinstance(script, str) and _ignores_failures(script):
        message = "`run` has several lines and no `set -e` before them, so a failure can be missed"
        problems.warn((*entry.where, "run"), message, "make `set -e` its first line")


def warn_about_python(keys: ProcessKeys, where: Where, problems: Problems) -> None:
    if keys.python and (mistake := path_mistake(keys.python)):
        problems.warn((*where, "python"), f"`python`: {mistake[0]}", mistake[1])


def _limit_doubts(check: Check, limits: Any) -> Iterator[tuple[Where, str, str]]:
    for name, given in limits.items():
        if check.measurements and name not in check.measurements:
            message = f"{check.kind} measures no `{name}`{did_you_mean(name, check.measurements)}"
            yield (name,), message, "correct the name under `limits`"
        unit = KNOWN_UNITS.get(f"{check.kind}.{name}")
        for index, limit in enumerate(given if isinstance(given, list) else [given]):
            place = (name, index) if isinstance(given, list) else (name,)
            for key in ("min", "max"):
                if doubt := doubt_about(limit.get(key), unit):
                    yield (*place, key), f"`{key}` of {name}: {doubt[0]}", doubt[1]
                elif unit and key in limit and not parse_quantity(limit[key]).can_be_in(unit):
                    message = f"`{key}` of {name}: {limit[key]} is not in {unit.value}"
                    yield (*place, key), message, WRONG_UNIT_HINT


def _ignores_failures(script: str) -> bool:
    code = _NOT_A_COMMAND_END.sub(lambda found: "" if found[0][0] == "#" else "_", script)
    commands = [line for line in code.split("\n") if line.strip()]
    unguarded = takewhile(lambda line: not _STOPS_ON_ERROR.search(line), commands[:-1])
    return any(line.split()[0] != "set" for line in unguarded)


def warn_about_group(group: Group, where: Where, problems: Problems) -> None:
    """`where` is the section that sets the group's `expect`."""
    patterns, expect = group.select.nodes, group.expect
    included, selects = inclusions(patterns), matcher(patterns)
    if isinstance(expect, tuple) and (never := [n for n in expect if not selects(n)]):
        detail = f"`expect` names {some(never)}, which `select` can never match"
    elif isinstance(expect, int) and included and all(map(is_exact, included)):
        if expect <= len(named := exact_names(patterns)):
            return
        detail = f"`expect` is {expect}, but `select` names {counted(len(named), 'node')}"
    else:
        return
    message = f"a contradiction in group {group.name}: {detail}"
    problems.warn((*where, "expect"), message, "correct `expect` or `select`")

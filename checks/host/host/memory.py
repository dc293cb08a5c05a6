"""Processes that the kernel killed for lack of memory."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence

from fleetcheck.checks.host._state.recent_log import WINDOW
from fleetcheck.checks.host._state.rises import Rise
from fleetcheck.checks.host.host.node import Node
from fleetcheck.checks.lib.hardware.sysfs import read_pairs, to_int
from fleetcheck.checks.lib.text import counted, some, span
from fleetcheck.checks.observations import Finding

# Only when the whole host ran out. A kill at a cgroup's own limit reads "cgroup out of memory".
OOM_PATTERN = r"Out of memory[^:]*: Kill(?:ed)? process \d+ \((.*?)\)"

_COUNTER = "oom_kill"
# A container has its own count, under cgroup v2 or v1. The host's includes the neighbours' kills.
_CONTAINER_FILES = ("fs/cgroup/memory.events", "fs/cgroup/memory/memory.oom_control")


def read_oom_kills(node: Node) -> dict[str, int]:
    files = (
        [node.sysfs / name for name in _CONTAINER_FILES]
        if node.container
        else [node.proc / "vmstat"]
    )
    counts = (to_int(read_pairs(file).get(_COUNTER)) for file in files)
    return next(({_COUNTER: count} for count in counts if count is not None), {})


def judge_oom(rises: Mapping[str, Rise], messages: Sequence[str]) -> Iterator[Finding]:
    if names := [found[1] for line in messages if (found := re.search(OOM_PATTERN, line))]:
        kills = f"{counted(len(names), 'OOM kill')} {WINDOW} ({some(sorted(set(names)), 4)})"
    elif rise := rises.get(_COUNTER):
        kills = f"{counted(rise.amount, 'OOM kill')} in the last {span(rise.seconds)}"
    else:
        return
    yield Finding(
        "host.oom",
        severity="warn",
        subject="host memory",
        message=f"{kills}, expected none",
        hint="find what uses the memory, or raise its limit; the server may need a restart",
    )

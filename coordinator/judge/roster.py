"""Which nodes each group has, and which are missing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from fleetcheck.coordinator.errors import UsageError, did_you_mean
from fleetcheck.coordinator.fleet.base import Node
from fleetcheck.coordinator.plan import Plan
from fleetcheck.coordinator.spec.keys import Selector
from fleetcheck.coordinator.spec.model import Group


@dataclass(frozen=True)
class Members:
    group: Group
    live: tuple[str, ...] = ()
    # Expected by name, but not alive.
    missing: tuple[str, ...] = ()
    # Selected, but Ray lists them as dead.
    dead: tuple[str, ...] = ()


@dataclass(frozen=True)
class Roster:
    groups: tuple[Members, ...] = ()
    left_out: tuple[str, ...] = ()


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return not patterns or any(fnmatchcase(name, pattern) for pattern in patterns)


def _selects(selector: Selector, node: Node) -> bool:
    return (
        _matches(node.name, selector.nodes)
        and selector.labels.items() <= node.labels.items()
        and selector.head in (None, node.head)
    )


def _members(group: Group, nodes: Sequence[Node], plan: Plan) -> Members:
    wanted = plan.filters.nodes
    selected = [n for n in nodes if _selects(group.select, n) and _matches(n.name, wanted)]
    live = tuple(node.name for node in selected if node.alive)
    dead = tuple(node.name for node in selected if not node.alive and not node.drained)
    named = list(group.expect) if isinstance(group.expect, tuple) else []
    accounted_for = {node.name for node in nodes if node.alive or node.drained}
    named += [
        n for n, old in plan.remembered.items() if old == group.name and n not in accounted_for
    ]
    if wanted:
        named += [n.name for n in selected if not n.alive and (not n.drained or n.name in wanted)]
    absent = {name for name in named if _matches(name, wanted)}.difference(live)
    return Members(group, live, tuple(sorted(absent)), tuple(n for n in dead if n not in absent))


def take_roster(plan: Plan, nodes: Sequence[Node]) -> Roster:
    """Raises UsageError if a node is in two groups, or `--nodes` names one that is in none."""
    wanted = plan.filters.nodes
    all_groups = [_members(group, nodes, plan) for group in plan.groups]
    groups_of: dict[str, list[str]] = {}
    for members in all_groups:
        for name in (*members.live, *members.missing):
            groups_of.setdefault(name, []).append(members.group.name)
    live = {name for members in all_groups for name in members.live}
    problems = [
        f"node {name} is in groups {' and '.join(groups)}; narrow their `select` or `expect`"
        for name, groups in groups_of.items()
        if len(groups) > 1 and name in live
    ]
    problems += [
        f"--nodes: no node in the spec's groups matches `{pattern}`"
        + did_you_mean(pattern, (node.name for node in nodes if node.name != pattern))
        for pattern in wanted
        if not any(fnmatchcase(name, pattern) for name in groups_of)
    ]
    if problems:
        raise UsageError("\n".join(problems[:20]))
    # A group that a filter leaves empty does not count for the gate.
    kept = [
        members
        for members in all_groups
        if (members.live or members.missing or not wanted)
        and (members.group.entries or not plan.filters.only)
    ]
    if wanted and not any(plan.has_work(members.group) for members in kept):
        raise UsageError("nothing to run: those nodes have none of those checks")
    audited = {name for members in kept for name in members.live}
    left_out = [n.name for n in nodes if n.alive and _matches(n.name, wanted)]
    return Roster(tuple(kept), tuple(name for name in left_out if name not in audited))

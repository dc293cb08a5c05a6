"""Keeps `--nodes` from hiding a fault that only a comparison with other nodes shows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from fleetcheck.checks.base import Level
from fleetcheck.checks.lib.text import counted
from fleetcheck.checks.observations import NotChecked
from fleetcheck.coordinator.judge.changes import EarlierFacts
from fleetcheck.coordinator.judge.drift import NodeNote, is_compared
from fleetcheck.coordinator.judge.fingerprints import needs_peers
from fleetcheck.coordinator.judge.roster import Members, Roster
from fleetcheck.coordinator.judge.series import performance
from fleetcheck.coordinator.plan import with_needs
from fleetcheck.coordinator.report.codes import Code
from fleetcheck.coordinator.report.model import PASSING, Result
from fleetcheck.coordinator.spec.model import Entry, Group


def _compared_facts(group: Group, entry: Entry, result: Result) -> list[str]:
    return [name for name in result.facts if is_compared(entry, name, group.compare)]


def _spec_gates_on_peers(group: Group, entry: Entry, result: Result) -> bool:
    compare = group.compare
    if compare.drift == "fail" and _compared_facts(group, entry, result):
        return True
    return compare.outliers == "fail" and any(
        not compare.ignores(entry.name, series.name) for (series, _), _ in performance(result)
    )


def _shows_corruption(group: Group, entry: Entry, result: Result) -> bool:
    failing = (name for name, info in entry.check.facts.items() if info.drift == "fail")
    return any(
        name in result.facts and is_compared(entry, name, group.compare) for name in failing
    ) or needs_peers(group, entry, result)


def _wants_peers(group: Group, entry: Entry, result: Result) -> bool:
    """GPUs that the user did not name are used only if the spec itself asks for the comparison."""
    if result.status not in PASSING or entry.once:
        return False
    return _spec_gates_on_peers(group, entry, result) or (
        _shows_corruption(group, entry, result)
        and not any(each.check.uses_gpu() for each in with_needs(group, [entry]).entries)
    )


def choose_peers(roster: Roster, results: Mapping[str, Mapping[str, Result]]) -> Roster:
    """The nodes outside `--nodes` that must run a check too, and which checks."""
    chosen = []
    for members in (members for members in roster.groups if members.left_out):
        group = members.group
        wanted = [
            entry
            for entry in group.entries
            if any(_wants_peers(group, entry, results[node][entry.name]) for node in members.live)
        ]
        if wanted:
            group = with_needs(group, wanted)
            cheap = all(entry.level is Level.QUICK for entry in group.entries)
            # Enough to outvote the named nodes, even if some peers are faulty too.
            count = len(members.left_out) if cheap else 2 * len(members.live) + 2
            chosen.append(Members(group, _spread(members.left_out, count)))
    return Roster(tuple(chosen))


def _spread(nodes: Sequence[str], count: int) -> tuple[str, ...]:
    """Neighbours often share a fault, so take nodes from all over the list."""
    count = min(count, len(nodes))
    return tuple(nodes[index * len(nodes) // count] for index in range(count))


def lack_of_peers(
    members: Members,
    entry: Entry,
    results: Mapping[str, Result],
    peers: Mapping[str, Result],
    earlier: EarlierFacts,
) -> Iterator[NodeNote]:
    """Report each passing result that a comparison could have failed, had there been peers."""
    group = members.group
    voters = sum(r.status in PASSING and r.ran_on is None for r in {**results, **peers}.values())
    unheard = len(members.excluded)
    if not any(result.status in PASSING for result in peers.values()):
        unheard += sum(n not in peers or peers[n].status == "error" for n in members.left_out)
    if voters > max(unheard, 1):
        return
    too_few = f"not compared with {counted(unheard, 'node')} that --nodes left out"
    for node, result in results.items():
        if result.status not in PASSING:
            continue
        if unheard and entry.severity == "fail" and _wants_peers(group, entry, result):
            hint = "give --nodes more nodes of this group, on which this check can run"
            yield node, Code.FLEET_NO_PEERS.finding(too_few, hint=hint)
        elif voters < 2 and _is_unproven(node, group, entry, result, earlier):
            finding = Code.FLEET_NO_PEERS.finding(
                "it has no reference, and no other node to compare with, so it proves nothing",
                hint="give it a reference, such as `manifest`; or use more nodes, or --baseline",
                severity="warn" if entry.allow_skip else "error",
            )
            yield node, finding
        elif entry.once:
            continue
        elif group.compare.drift == "fail" and _compared_facts(group, entry, result):
            reason = too_few if unheard else "there is no other node to compare with"
            yield node, NotChecked("drift", reason)
        elif unheard and _shows_corruption(group, entry, result):
            yield node, NotChecked("drift", too_few)


def _is_unproven(
    node: str, group: Group, entry: Entry, result: Result, earlier: EarlierFacts
) -> bool:
    return any(
        info.needs_peers_unless
        and name in result.facts
        and not result.facts.get(info.needs_peers_unless)
        and is_compared(entry, name, group.compare)
        and not earlier.confirms(node, group, entry, result, name)
        for name, info in entry.check.facts.items()
    )

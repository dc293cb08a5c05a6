"""Runs a check that spans two nodes, in rounds that tell a bad node from its partner.

Everyone is paired once. A pair that fails, or is far slower than the rest, shows only that one of
the two is bad, so each of them then meets a node that has done well. That meeting decides.
"""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from fleetcheck.checks.observations import Fact, NotChecked
from fleetcheck.coordinator.audit.dispatch import Dispatcher, Job
from fleetcheck.coordinator.judge.result import judge_result, with_findings
from fleetcheck.coordinator.report.codes import Code
from fleetcheck.coordinator.report.model import Result
from fleetcheck.coordinator.spec.model import Entry

Pair = tuple[str, str]
# The fact in which a pair's first node says where it waits for the second.
RENDEZVOUS = "rendezvous"
# A pair under this share of the median pair's speed is measured again with other partners.
_SLOW = 0.9


@dataclass(frozen=True)
class Meeting:
    """What each node of a pair reported."""

    results: dict[str, Result]

    @property
    def clean(self) -> bool:
        both = len(self.results) == 2
        return both and all(r.status == "pass" for r in self.results.values())

    @property
    def speed(self) -> float:
        measured = (m for result in self.results.values() for m in result.measurements)
        return min((m.value for m in measured if m.better == "higher"), default=0.0)


Meet = Callable[[Sequence[Pair]], list[Meeting]]


def _good(meetings: Sequence[Meeting]) -> list[Meeting]:
    speeds = [meeting.speed for meeting in meetings if meeting.clean]
    floor = _SLOW * statistics.median_high(speeds) if speeds else 0.0
    return [meeting for meeting in meetings if meeting.clean and meeting.speed >= floor]


def _neighbours(nodes: Sequence[str]) -> list[Pair]:
    return list(zip(nodes[::2], nodes[1::2], strict=False))


def single_out(nodes: Sequence[str], meet: Meet) -> dict[str, Result]:
    """Each node's result from the meeting that says most about it. Takes two or more nodes."""
    meetings = meet(_neighbours(nodes))
    # Other partners are tried while every pair has a bad node in it. Three nodes make only one
    # pair at a time, which gives no speed to compare with, so all their pairs meet.
    for order in ([*nodes[1:], nodes[0]], [*nodes[::2], *nodes[1::2]]):
        if len(nodes) == 3 or (len(nodes) > 3 and not _good(meetings)):
            meetings += meet(_neighbours(order))
    fastest_last = sorted(_good(meetings), key=lambda meeting: meeting.speed)
    proven = {node: m.results[node] for m in fastest_last for node in m.results}
    if not proven:
        return _undecided(nodes, meetings)
    decided = dict(proven)
    suspects = [node for node in nodes if node not in proven]
    partners = list(proven)
    for at in range(0, len(suspects), len(partners)):
        # The suspect goes first, so that it has a result even if it never gets to meet.
        pairs = list(zip(suspects[at : at + len(partners)], partners, strict=False))
        for (suspect, _), meeting in zip(pairs, meet(pairs), strict=True):
            decided[suspect] = _with_partners_view(suspect, meeting)
    return decided


def _with_partners_view(node: str, meeting: Meeting) -> Result:
    """A sound partner's complaint counts against the node, even if the node itself saw nothing."""
    own = meeting.results[node]
    others = (r for other, r in meeting.results.items() if other != node)
    complaints = [f for result in others for f in result.findings if f.severity == "fail"]
    return with_findings(own, complaints) if own.status == "pass" else own


def _undecided(nodes: Sequence[str], meetings: Iterable[Meeting]) -> dict[str, Result]:
    reason = "no pair passed, so a fault may be this node's or its partner's"
    note = NotChecked("which node is at fault", reason)
    results = {n: _with_partners_view(n, m) for m in meetings for n in m.results}
    return {
        node: result if result.status == "skip" else replace(result, not_checked=(note,))
        for node, result in results.items()
    }


class _Meetings:
    def __init__(self, entry: Entry, dispatcher: Dispatcher, wait: Callable[[], list[Job]]) -> None:
        self._entry, self._dispatcher, self._wait = entry, dispatcher, wait

    def meet(self, pairs: Sequence[Pair]) -> list[Meeting]:
        at_once = max(1, (self._dispatcher.max_parallel or 2 * len(pairs)) // 2)
        batches = (pairs[at : at + at_once] for at in range(0, len(pairs), at_once))
        return [meeting for batch in batches for meeting in self._side_by_side(batch)]

    def alone(self, node: str) -> Result:
        job = self._dispatcher.start(node, self._entry)
        while self._dispatcher.busy:
            self._wait()
        return self._judge(job)

    def _side_by_side(self, pairs: Sequence[Pair]) -> list[Meeting]:
        start, hostnames = self._dispatcher.start, self._dispatcher.hostnames
        jobs = {(a, b): [start(a, self._entry, {"rank": 0, "partner": b})] for a, b in pairs}
        ended: set[Job] = set()
        while self._dispatcher.busy:
            ended.update(self._wait())
            for (first, second), started in jobs.items():
                if len(started) == 1 and started[0] not in ended and (at := _address(started[0])):
                    role = {"rank": 1, "partner": first, RENDEZVOUS: at}
                    same_machine = hostnames[first] == hostnames[second]
                    started.append(start(second, self._entry, role, same_machine))
        return [Meeting({job.node: self._judge(job) for job in both}) for both in jobs.values()]

    def _judge(self, job: Job) -> Result:
        seen = [o for o in job.observations if not (isinstance(o, Fact) and o.name == RENDEZVOUS)]
        return judge_result(self._entry, seen, job.seconds)


def _address(job: Job) -> str | None:
    facts = (seen for seen in job.observations if isinstance(seen, Fact))
    return next((fact.value for fact in facts if fact.name == RENDEZVOUS), None)


def run_in_pairs(
    entry: Entry, nodes: Sequence[str], dispatcher: Dispatcher, wait: Callable[[], list[Job]]
) -> dict[str, Result]:
    meetings = _Meetings(entry, dispatcher, wait)
    live = [node for node in nodes if node not in dispatcher.lost]
    results = single_out(live, meetings.meet) if len(live) > 1 else {}
    for node in nodes:
        if node in results:
            continue
        if node in dispatcher.lost or dispatcher.interrupted or len(live) == 1:
            results[node] = meetings.alone(node)
        else:
            message = "no other node got as far as waiting for this one"
            hint = "mend the other nodes' results for this check first"
            unmet = Code.NODE_NO_PARTNER.finding(message, hint=hint)
            results[node] = judge_result(entry, [unmet], 0.0)
    return results

"""Runs each node's checks, in the order that their `needs` require."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import date

from fleetcheck.coordinator.audit.dispatch import Dispatcher, Job
from fleetcheck.coordinator.audit.pairing import run_in_pairs
from fleetcheck.coordinator.judge.comparison import Results
from fleetcheck.coordinator.judge.redaction import Redact, redact_result
from fleetcheck.coordinator.judge.result import judge_result, skipped
from fleetcheck.coordinator.judge.roster import Members, Roster
from fleetcheck.coordinator.judge.waivers import waive
from fleetcheck.coordinator.plan import Plan
from fleetcheck.coordinator.report.model import PASSING, Result
from fleetcheck.coordinator.spec.model import Entry


class Watcher:
    """Receives the progress of a run. This base class ignores it."""

    def begin(self, nodes: int, checks: int) -> None: ...

    def result(self, node: str, result: Result) -> None: ...

    def tick(self, running: Callable[[], Sequence[Job]]) -> None: ...


def _skip_reason(need: Result) -> str:
    if need.status == "skip":
        # In a chain of needs, keep the first reason.
        chained = need.summary.startswith("needs ")
        return need.summary if chained else f"needs {need.name}, which was skipped: {need.summary}"
    return f"needs {need.name}, which {'failed' if need.status == 'fail' else 'could not check'}"


class Rounds:
    def __init__(
        self,
        plan: Plan,
        roster: Roster,
        dispatcher: Dispatcher,
        watcher: Watcher,
        today: date,
        redact: Redact,
    ) -> None:
        self._today = today
        self._redact = redact
        self._plan = plan
        self._roster = roster
        self._dispatcher = dispatcher
        self._watcher = watcher
        self._members = {node: members for members in roster.groups for node in members.live}
        self.results: Results = {node: {} for node in self._members}
        self._started: set[tuple[str, str]] = set()
        # By group and check: the result of a `once` check, or None while a node is running it.
        self._once: dict[tuple[str, str], Result | None] = {}

    def run(self) -> None:
        """Afterwards every node has a result for each of its checks."""
        total = sum(len(members.group.entries) for members in self._members.values())
        self._watcher.begin(len(self._members), total)
        while True:
            for node in self._members:
                self._advance(node)
            while self._dispatcher.busy:
                for job in self._wait():
                    self._finish(job)
            if not self._run_a_paired_check():
                return

    def run_again(self, wanted: Sequence[tuple[str, Entry]]) -> dict[tuple[str, str], Result]:
        """Run checks a second time. Returns their results by node and check name."""
        jobs = [self._dispatcher.start(node, entry) for node, entry in wanted]
        while self._dispatcher.busy:
            self._wait()
        return {
            (job.node, job.entry.name): judge_result(job.entry, job.observations, job.seconds)
            for job in jobs
        }

    def _wait(self) -> list[Job]:
        ended = self._dispatcher.wait()
        self._watcher.tick(lambda: self._dispatcher.running)
        return ended

    def _record(self, node: str, result: Result) -> None:
        # Waive it now, so that the checks that need this one still run.
        result = waive(result, node, self._members[node].group.waivers, self._today)
        self.results[node][result.name] = result
        self._watcher.result(node, redact_result(result, self._redact))

    def _is_ready(self, node: str, entry: Entry) -> bool:
        done = self.results[node]
        return entry.name not in done and all(need in done for need in entry.needs)

    def _advance(self, node: str) -> None:
        """Start or skip every check of this node whose needs have a result."""
        finished = -1
        while finished != len(self.results[node]):
            finished = len(self.results[node])
            for entry in self._members[node].group.entries:
                if self._is_ready(node, entry) and (node, entry.name) not in self._started:
                    self._start_or_skip(node, entry)

    def _start_or_skip(self, node: str, entry: Entry) -> None:
        once = (self._members[node].group.name, entry.name)
        needs = [self.results[node][name] for name in entry.needs]
        if not self._plan.runs(entry):
            reason = f"left out: it runs from level {entry.level.value}"
            self._record(node, skipped(entry, reason))
        elif unmet := next((need for need in needs if need.status not in PASSING), None):
            self._record(node, skipped(entry, _skip_reason(unmet)))
        elif shared := self._once.get(once):
            self._record(node, shared)
        elif once not in self._once and not entry.check.paired:
            self._started.add((node, entry.name))
            self._dispatcher.start(node, entry)
            if entry.once:
                self._once[once] = None

    def _finish(self, job: Job) -> None:
        members = self._members[job.node]
        result = judge_result(job.entry, job.observations, job.seconds)
        if not job.entry.once:
            self._record(job.node, result)
            self._advance(job.node)
            return
        once = (members.group.name, job.entry.name)
        del self._once[once]
        # If its node was lost, the next one that is ready runs it.
        if not job.aborted:
            self._once[once] = result = replace(result, ran_on=job.node)
        self._record(job.node, result)
        for node in members.live:
            self._advance(node)

    def _run_a_paired_check(self) -> bool:
        """Run one paired check, now that the nodes are idle. Returns whether there was one."""
        for members in self._roster.groups:
            for entry in members.group.entries:
                if nodes := self._ready_to_pair(members, entry):
                    judged = run_in_pairs(entry, nodes, self._dispatcher, self._wait)
                    for node, result in judged.items():
                        self._record(node, result)
                    return True
        return False

    def _ready_to_pair(self, members: Members, entry: Entry) -> list[str]:
        if not entry.check.paired:
            return []
        return [node for node in members.live if self._is_ready(node, entry)]

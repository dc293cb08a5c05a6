"""One audit: reach the fleet, run the plan, judge it."""

from __future__ import annotations

import contextlib
import os
import threading
import time
import traceback
from dataclasses import dataclass, replace
from datetime import datetime, timezone

from fleetcheck import __version__
from fleetcheck.agent.protocol import Settings
from fleetcheck.agent.secrets import redactor
from fleetcheck.checks.observations import Finding
from fleetcheck.coordinator.dispatch import Dispatcher
from fleetcheck.coordinator.errors import UnreachableError, UsageError
from fleetcheck.coordinator.fleet import Fleet, LocalFleet
from fleetcheck.coordinator.judge.gate import judge_group, judge_members, overall
from fleetcheck.coordinator.plan import Plan
from fleetcheck.coordinator.report import Report
from fleetcheck.coordinator.roster import take_roster
from fleetcheck.coordinator.rounds import Rounds, Watcher
from fleetcheck.coordinator.shipping import library_locations

_INTERRUPTED = Finding(
    "run.interrupted", severity="error", message="the run was interrupted; this report is partial"
)


@dataclass(frozen=True)
class Target:
    """Where to run."""

    address: str | None = None
    local: bool = False

    def __post_init__(self) -> None:
        if self.local and self.address is not None:
            raise UsageError("--local runs without Ray, so it takes no --address")
        if self.address is not None and not self.address.strip():
            raise UsageError("--address is empty")

    @property
    def arguments(self) -> tuple[str, ...]:
        return ("--local",) if self.local else ("--address", self.address) if self.address else ()


def audit(
    plan: Plan, target: Target, watcher: Watcher | None = None, stop: threading.Event | None = None
) -> Report:
    """Whatever goes wrong once the plan is accepted, there is a report. `stop` ends it early."""
    began = time.monotonic()
    stop = stop or threading.Event()
    report = blank_report(plan, target)
    try:
        with contextlib.closing(_reach(plan, target, stop)) as fleet:
            report = _run(plan, fleet, watcher or Watcher(), stop, replace(report, via=fleet.via))
    except UsageError:
        raise
    except UnreachableError as error:
        hint = "check the address, the token (RAY_AUTH_TOKEN) and that the head is up; nothing ran"
        cause = Finding("run.unreachable", severity="error", message=str(error), hint=hint)
        report = failed(report, _INTERRUPTED if stop.is_set() else cause)
    except Exception:
        message = redactor(plan.spec.secrets)(traceback.format_exc().rstrip())
        hint = "this is a fault in fleetcheck or on this machine, not a verdict on the fleet"
        report = failed(
            report, Finding("run.crashed", severity="error", message=message, hint=hint)
        )
    return replace(report, seconds=round(time.monotonic() - began, 3))


def blank_report(plan: Plan, target: Target) -> Report:
    return Report(
        name=plan.spec.name,
        verdict="error",
        level=plan.level,
        started=datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ"),
        seconds=0.0,
        version=__version__,
        command=("fleetcheck", "run", *plan.spec.arguments, *target.arguments),
        filters=plan.filters,
    )


def failed(report: Report, cause: Finding) -> Report:
    """Mark a run that did not get to its end."""
    return replace(report, verdict="error", partial=True, findings=(*report.findings, cause))


def _reach(plan: Plan, target: Target, stop: threading.Event) -> Fleet:
    settings = Settings(
        cwd=os.getcwd(),
        libraries=library_locations(),
        user_modules=plan.spec.user_modules,
        secrets=plan.spec.secrets,
    )
    if target.local:
        return LocalFleet(settings)
    from fleetcheck.coordinator.cluster.connect import connect

    return connect(target.address, settings, stop)


def _run(
    plan: Plan, fleet: Fleet, watcher: Watcher, stop: threading.Event, report: Report
) -> Report:
    roster = take_roster(plan, fleet.nodes)
    dispatcher = Dispatcher(fleet, plan.spec.max_parallel, stop)
    rounds = Rounds(plan, roster, dispatcher, watcher)
    rounds.run()
    judged = [(m, judge_members(m, rounds.results, dispatcher.lost)) for m in roster.groups]
    groups = tuple(judge_group(m, nodes, bool(plan.filters.nodes)) for m, nodes in judged)
    report = replace(
        report,
        verdict=overall(groups),
        left_out=roster.left_out,
        groups=groups,
        nodes=tuple(node for _, nodes in judged for node in nodes),
    )
    return failed(report, _INTERRUPTED) if dispatcher.interrupted else report

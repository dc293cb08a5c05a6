"""The report: everything that a run found, in the form that is saved as JSON."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime, timezone
from functools import cache, lru_cache
from typing import Any, Literal

from pydantic import TypeAdapter

from fleetcheck.checks.base import Level
from fleetcheck.checks.observations import Finding, Measurement, NotChecked
from fleetcheck.coordinator.report.codes import Code

SCHEMA = 1
Verdict = Literal["pass", "fail", "error"]
Status = Literal["pass", "warn", "fail", "error", "skip"]
STATUSES_WORST_FIRST: tuple[Status, ...] = ("fail", "error", "warn", "pass", "skip")
PASSING = ("pass", "warn")
EXIT_CODES: dict[Verdict, int] = {"pass": 0, "fail": 1, "error": 3}

# Fewer values than this have no majority.
MIN_PEERS = 3
# A reason under `not_checked`. Outputs know it by its prefix, in saved reports too.
TOO_FEW_PEERS_PREFIX = "too few peers"
TOO_FEW_PEERS = f"{TOO_FEW_PEERS_PREFIX}: it needs {MIN_PEERS} nodes or GPUs of the same model"
# The summary of a check that is above the run's level starts with this.
LEFT_OUT_PREFIX = "left out: "


def severity_rank(status: Status) -> int:
    """0 is the worst."""
    return STATUSES_WORST_FIRST.index(status)


def worst(statuses: Iterable[Status]) -> Status:
    return min(statuses, key=severity_rank, default="skip")


def headline(finding: Finding) -> str:
    # A drift message already names its subject.
    if not finding.subject or finding.code == Code.FLEET_DRIFT:
        return finding.message
    return f"{finding.subject}: {finding.message}"


@dataclass(frozen=True, kw_only=True, slots=True)
class Result:
    """One check on one node."""

    name: str
    check: str
    status: Status
    seconds: float = 0.0
    summary: str = ""
    findings: tuple[Finding, ...] = ()
    not_checked: tuple[NotChecked, ...] = ()
    facts: dict[str, Any] = field(default_factory=dict)
    measurements: tuple[Measurement, ...] = ()
    # For a `once` check, the node that ran it for the whole group.
    ran_on: str | None = None
    # It ran twice because a measurement was slow. That measurement has the better value.
    measured_again: bool = False
    # It was skipped because these checks, which it needs directly or not, failed or had an error.
    blocked_by: tuple[str, ...] = ()
    # When the check ran, if this result is from an earlier run than the report's.
    checked_at: str | None = None
    # With a history: when it took its present status.
    since: str | None = None

    @property
    def ran(self) -> bool:
        never_started = (Code.SKIP_NOT_ALLOWED, Code.NODE_NO_PARTNER)
        return self.status != "skip" and all(f.code not in never_started for f in self.findings)


@dataclass(frozen=True, kw_only=True, slots=True)
class NodeReport:
    name: str
    group: str
    status: Status
    # With a history: when it took its present status.
    since: str | None = None
    # Which machine it is. Empty for a node that Ray does not list.
    hostname: str = ""
    address: str = ""
    ray_id: str = ""
    labels: dict[str, str] = field(default_factory=dict)
    results: tuple[Result, ...] = ()
    # About the node itself, such as `node.lost`.
    findings: tuple[Finding, ...] = ()


@dataclass(frozen=True, kw_only=True, slots=True)
class GroupReport:
    name: str
    verdict: Verdict
    expected: int
    passing: int
    min_passing: int
    findings: tuple[Finding, ...] = ()
    # The `needs` of each check that has any.
    needs: dict[str, tuple[str, ...]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True, slots=True)
class Filters:
    """The part of the spec that the caller chose. A pass says nothing about the rest."""

    level: Level | None = None
    only: tuple[str, ...] = ()
    nodes: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True, slots=True)
class Report:
    """The outcome of one audit. Its attributes are the keys of the JSON report."""

    schema: int = SCHEMA
    name: str
    verdict: Verdict
    level: Level
    started: str
    seconds: float
    # The release of fleetcheck that wrote it.
    version: str = ""
    # The machine that ran the audit.
    hostname: str = ""
    # How the nodes were reached.
    via: str = ""
    # The command that repeats the audit, as words. Recheck commands add filters to it.
    command: tuple[str, ...] = ()
    # The folder in which the command ran, and the variables that it used. A secret has no value.
    folder: str = ""
    variables: dict[str, str | None] = field(default_factory=dict)
    filters: Filters = Filters()
    # When the run that served as the baseline started.
    baseline: str | None = None
    # The run ended early, so some checks are missing.
    partial: bool = False
    # About the run itself, such as an unreachable cluster.
    findings: tuple[Finding, ...] = ()
    # Live nodes that no group selects.
    left_out: tuple[str, ...] = ()
    groups: tuple[GroupReport, ...] = ()
    nodes: tuple[NodeReport, ...] = ()

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.verdict]

    @property
    def passing_nodes(self) -> list[str]:
        """A machine that joined twice is listed only if both of its nodes pass."""
        unfit = {twin for n in self.nodes if n.status not in PASSING for twin in _joined_as(n)}
        passing = (node for node in self.nodes if node.status in PASSING)
        return [node.name for node in passing if unfit.isdisjoint(_joined_as(node))]

    def to_json(self) -> str:
        return report_adapter().dump_json(self, indent=1).decode() + "\n"

    def __str__(self) -> str:
        from fleetcheck.coordinator.report.text import plain_text

        return plain_text(self)


def _joined_as(node: NodeReport) -> list[tuple[str, str, str]]:
    """Its machine and the name that it shares with another node. Empty if it shares none."""
    shared = (f.subject for f in node.findings if f.code == Code.NODE_DUPLICATE)
    return [(name, node.hostname, node.address) for name in shared]


@lru_cache(maxsize=4096)
def time_text(seconds: float) -> str:
    """A time as reports write it."""
    return datetime.fromtimestamp(seconds, timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")


def parse_time(text: str) -> datetime:
    # Python 3.10 does not read the `Z`.
    return datetime.fromisoformat(text.replace("Z", "+00:00"))


def start_time(report: Report) -> datetime:
    return parse_time(report.started)


@cache
def report_adapter() -> TypeAdapter[Report]:
    return TypeAdapter(Report)

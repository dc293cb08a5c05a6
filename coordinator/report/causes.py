"""Groups a report's findings by cause, for the outputs that people read."""

from __future__ import annotations

import posixpath
from dataclasses import dataclass, field

from fleetcheck.checks.lib.formats.model_faults import (
    ALL_TENSORS,
    GGUF_HAS_OWN_CONFIG,
    SOME_TENSORS,
)
from fleetcheck.checks.lib.text import counted, some
from fleetcheck.checks.observations import Finding, Severity
from fleetcheck.coordinator.report.model import (
    TOO_FEW_PEERS,
    TOO_FEW_PEERS_PREFIX,
    GroupReport,
    Report,
    headline,
    severity_rank,
)


def action_text(finding: Finding) -> str:
    """Empty if the finding asks for no action."""
    return "" if finding.action in (None, "none") else str(finding.action)


@dataclass
class Cause:
    """Every finding of one code and severity. The dictionaries are ordered sets."""

    code: str
    severity: Severity
    nodes: dict[str, None] = field(default_factory=dict)
    checks: dict[str, None] = field(default_factory=dict)
    # Each message, and the nodes that have it.
    messages: dict[str, dict[str, None]] = field(default_factory=dict)
    # Likewise each fix, each folder that holds a file with this finding, and each action.
    hints: dict[str, dict[str, None]] = field(default_factory=dict)
    folders: dict[str, dict[str, None]] = field(default_factory=dict)
    actions: dict[str, dict[str, None]] = field(default_factory=dict)
    # With a history: each time at which one of its results took its status, and on which nodes.
    since: dict[str, dict[str, None]] = field(default_factory=dict)

    def add(self, finding: Finding, node: str = "", check: str = "", since: str = "") -> None:
        text = headline(finding)
        # Name the check, unless the code or the message already does.
        if check and not finding.code.startswith(f"{check}.") and not text.startswith(f"{check}: "):
            text = f"{check}: {text}"
        folder = "" if finding.path in text else posixpath.dirname(finding.path)
        own = {node: None} if node else {}
        for texts, key in (
            (self.messages, text),
            (self.hints, finding.hint),
            (self.folders, folder),
            (self.actions, action_text(finding)),
            (self.since, since),
        ):
            if key or texts is self.messages:
                texts.setdefault(key, {}).update(own)
        self.nodes |= own
        if check:
            self.checks[check] = None


def causes(report: Report) -> list[Cause]:
    """Worst first, then those with the most nodes."""
    found: dict[tuple[str, Severity], Cause] = {}

    def add(finding: Finding, node: str = "", check: str = "", since: str | None = None) -> None:
        key = (finding.code, finding.severity)
        if key not in found:
            found[key] = Cause(*key)
        found[key].add(finding, node, check, since or "")

    for finding in (*report.findings, *(f for group in report.groups for f in group.findings)):
        add(finding)
    for node in report.nodes:
        for finding in node.findings:
            add(finding, node.name, since=node.since)
        for result in node.results:
            for finding in result.findings:
                add(finding, node.name, result.name, result.since)
    return sorted(found.values(), key=lambda c: (severity_rank(c.severity), -len(c.nodes)))


def not_checked(report: Report) -> dict[str, dict[str, None]]:
    """Each thing that was not checked, and on which nodes."""
    notes: dict[str, dict[str, None]] = {}
    for node in report.nodes:
        # One line for all such checks. A single node would otherwise have one per benchmark.
        without_peers = []
        for result in node.results:
            for part in result.not_checked:
                if part.reason.startswith(TOO_FEW_PEERS_PREFIX):
                    without_peers.append(result.name)
                else:
                    text = f"{result.name}: {part.subject}: {part.reason}"
                    notes.setdefault(text, {})[node.name] = None
        if without_peers:
            notes.setdefault(f"outliers in {some(without_peers)}: {TOO_FEW_PEERS}", {})[
                node.name
            ] = None
    return notes


def not_run(report: Report) -> list[str]:
    """The words of `--only`, or else the check that `--launch` adds, that ran on no node."""
    asked = report.filters.only or ["launch"] * ("--launch" in report.command)
    if not asked or not report.nodes:
        return []
    ran = {word for n in report.nodes for r in n.results if r.ran for word in (r.name, r.check)}
    return [word for word in dict.fromkeys(asked) if word not in ran]


def passing_count(report: Report) -> str:
    """Write `30 of 32 nodes pass, 31 needed`."""
    if not report.groups:
        return "nothing was checked"
    expected = sum(group.expected for group in report.groups)
    passing = sum(group.passing for group in report.groups)
    needed = sum(group.min_passing for group in report.groups)
    text = f"{passing:,} of {counted(expected, 'node')} {'passes' if expected == 1 else 'pass'}"
    return text if needed == expected or len(report.groups) > 1 else f"{text}, {needed:,} needed"


def group_count(group: GroupReport) -> str:
    return f"{group.passing:,} of {group.expected:,} pass, {group.min_passing:,} needed"


def _unjudged_tensors(report: Report) -> str:
    """Say so if `model` left tensors unjudged."""
    subjects = set()
    for node in report.nodes:
        for result in (result for result in node.results if result.check == "model"):
            subjects |= {part.subject for part in result.not_checked}
            # On a node that fails, the failure explains the skip.
            skipped = result.status == "skip" and node.status != "fail"
            if skipped and result.summary != GGUF_HAS_OWN_CONFIG:
                subjects.add(ALL_TENSORS)
    if ALL_TENSORS in subjects:
        return "tensors not checked against a config"
    in_part = any(s.rpartition("/")[2] in (ALL_TENSORS, SOME_TENSORS) for s in subjects)
    return "some tensors not checked against a config" if in_part else ""


def scope(report: Report) -> str:
    """What the verdict covers, and how the nodes were reached."""
    kinds = {r.check for node in report.nodes for r in node.results if r.ran}
    unread = "tensor values not read" if "checkpoint" in kinds and "weights" not in kinds else ""
    caveats = ", ".join(filter(None, (unread, _unjudged_tensors(report))))
    parts = ["partial" if report.partial and report.nodes else ""]
    parts.append(f"level {report.level.value}" + (f": {caveats}" if caveats else ""))
    left = not_run(report)
    ran = [word for word in report.filters.only if word not in left]
    for label, words in (("only", ran), ("not run:", left), ("nodes", report.filters.nodes)):
        parts.append(f"{label} {','.join(words)}" if words else "")
    parts.append(f"baseline of {report.baseline}" if report.baseline else "")
    parts += [report.via, f"{report.seconds:.1f} s"]
    return "; ".join(part for part in parts if part)

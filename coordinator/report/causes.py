"""Groups a report's findings by cause, for the outputs that people read."""

from __future__ import annotations

import glob
import re
import shlex
from dataclasses import dataclass, field

from fleetcheck.checks.lib.text import counted, some
from fleetcheck.checks.observations import Finding, Severity
from fleetcheck.coordinator.report.codes import Code
from fleetcheck.coordinator.report.model import (
    TOO_FEW_PEERS,
    TOO_FEW_PEERS_PREFIX,
    GroupReport,
    Report,
    headline,
    severity_rank,
)

# More names would make the recheck command caveatable, so it then checks all nodes.
_MAX_NODES_IN_COMMAND = 20
_MAX_HINTS = 3


@dataclass
class Cause:
    """Every finding of one code and severity. The dictionaries are ordered sets."""

    code: str
    severity: Severity
    nodes: dict[str, None] = field(default_factory=dict)
    checks: dict[str, None] = field(default_factory=dict)
    # Each message, and the nodes that have it.
    messages: dict[str, dict[str, None]] = field(default_factory=dict)
    hints: dict[str, None] = field(default_factory=dict)

    @property
    def top_hints(self) -> list[str]:
        return list(self.hints)[:_MAX_HINTS]

    def add(self, finding: Finding, node: str = "", check: str = "") -> None:
        text = headline(finding)
        # Name the check, unless the code or the message already does.
        if check and not finding.code.startswith(f"{check}.") and not text.startswith(f"{check}: "):
            text = f"{check}: {text}"
        message_nodes = self.messages.setdefault(text, {})
        for names, item in ((message_nodes, node), (self.nodes, node), (self.checks, check)):
            if item:
                names[item] = None
        if finding.hint:
            self.hints[finding.hint] = None


def causes(report: Report) -> list[Cause]:
    """Worst first, then those with the most nodes."""
    found: dict[tuple[str, Severity], Cause] = {}

    def add(finding: Finding, node: str = "", check: str = "") -> None:
        key = (finding.code, finding.severity)
        if key not in found:
            found[key] = Cause(*key)
        found[key].add(finding, node, check)

    for finding in (*report.findings, *(f for group in report.groups for f in group.findings)):
        add(finding)
    for node in report.nodes:
        for finding in node.findings:
            add(finding, node.name)
        for result in node.results:
            for finding in result.findings:
                add(finding, node.name, result.name)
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


def _node_pattern(node: str) -> str:
    # `--nodes` splits at commas and strips spaces, and a control character cannot be pasted.
    return re.sub(r"[,\s\x00-\x1f\x7f-\x9f]", "?", glob.escape(node))


def recheck(report: Report, cause: Cause) -> str:
    """The command that runs just this cause's checks again, safe to paste into a shell."""
    if not cause.nodes or not report.command:
        return ""
    words = list(report.command)
    has_spec = len(words) > 2 and not words[2].startswith("--")
    if (level := report.filters.level) and (has_spec or level.value != "quick"):
        words += ["--level", level.value]
    # Some findings come from comparing nodes, and need them all.
    needs_all_nodes = cause.code.startswith(("fleet.", "network."))
    if "--local" not in words and len(cause.nodes) <= _MAX_NODES_IN_COMMAND and not needs_all_nodes:
        words += ["--nodes", ",".join(map(_node_pattern, cause.nodes))]
    elif report.filters.nodes:
        words += ["--nodes", ",".join(report.filters.nodes)]
    if cause.code.startswith("node.") and report.filters.only:
        return shlex.join([*words, "--only", ",".join(report.filters.only)])
    if cause.checks and cause.code != Code.NODE_LOST:
        words += ["--only", ",".join(cause.checks)]
    return shlex.join(words)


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


def scope(report: Report) -> str:
    """What the verdict covers, and how the nodes were reached."""
    kinds = {r.check for node in report.nodes for r in node.results if r.status != "skip"}
    caveat = ": tensor values not read" if "checkpoint" in kinds and "weights" not in kinds else ""
    parts = ["partial" if report.partial and report.nodes else ""]
    parts.append(f"level {report.level.value}{caveat}")
    for label, words in (("only", report.filters.only), ("nodes", report.filters.nodes)):
        parts.append(f"{label} {','.join(words)}" if words else "")
    parts.append(f"baseline of {report.baseline}" if report.baseline else "")
    parts += [report.via, f"{report.seconds:.1f} s"]
    return "; ".join(part for part in parts if part)

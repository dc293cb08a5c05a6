"""Remembers the nodes of earlier rounds, so that one that disappears is reported missing."""

from __future__ import annotations

from fleetcheck.coordinator.report.codes import Code
from fleetcheck.coordinator.report.model import Report


class NodeMemory:
    def __init__(self, remember: float) -> None:
        self._remember = remember
        # By node: its group, and since when it has been missing.
        self._nodes: dict[str, tuple[str, float | None]] = {}

    def expected(self, now: float) -> dict[str, str]:
        """The group of each node that the next round should find."""
        return {
            name: group
            for name, (group, since) in self._nodes.items()
            if now - (now if since is None else since) < self._remember
        }

    def update(self, report: Report, now: float) -> None:
        # A round that never reached the cluster says nothing about who has left.
        if not report.groups:
            return
        before, self._nodes = self._nodes, {}
        for node in report.nodes:
            if all(finding.code != Code.NODE_MISSING for finding in node.findings):
                self._nodes[node.name] = node.group, None
            elif node.name in before:
                since = before[node.name][1]
                self._nodes[node.name] = node.group, now if since is None else since

"""The report as one self-contained page. Only its filters and details need JavaScript."""

from __future__ import annotations

import base64
import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from jinja2 import Environment, FunctionLoader, Template

from fleetcheck.checks.lib.text import counted, printable_lines, some
from fleetcheck.checks.observations import Finding
from fleetcheck.checks.units import show
from fleetcheck.coordinator.judge.facts import fact_text
from fleetcheck.coordinator.judge.fingerprints import exact_facts
from fleetcheck.coordinator.judge.series import describe
from fleetcheck.coordinator.outputs.plots import choose_plots
from fleetcheck.coordinator.report.causes import (
    causes,
    group_count,
    not_checked,
    passing_count,
    scope,
)
from fleetcheck.coordinator.report.model import (
    NodeReport,
    Report,
    Result,
    Status,
    headline,
    severity_rank,
)
from fleetcheck.coordinator.report.recheck import recheck

# Not every reader can tell the colours apart.
_SYMBOLS = {"pass": "✓", "warn": "!", "fail": "✗", "error": "?", "skip": "-"}


def render(report: Report) -> str:
    counts = Counter(node.status for node in report.nodes)
    return (
        _template()
        .render(
            report=report,
            causes=causes(report),
            not_checked=not_checked(report),
            status_counts=[
                (status, counts[status]) for status in sorted(counts, key=severity_rank)
            ],
            grids=list(_grids(report)),
            plots=choose_plots(report),
            details=_Details().of(report),
            symbols=_SYMBOLS,
            style=_read("page.css"),
            script=_read("page.js"),
        )
        .lstrip()
    )


def _read(name: str) -> str:
    return (files(__package__) / "templates" / name).read_text(encoding="utf-8")


@cache
def _template() -> Template:
    environment = Environment(
        loader=FunctionLoader(_read),
        autoescape=True,
        # Autoescaping leaves control characters in. Markup, a subclass of str, is already safe.
        finalize=lambda value: printable_lines(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    for function in (counted, group_count, passing_count, recheck, scope, show, some):
        environment.filters[function.__name__] = function
    environment.filters.update(csp_hash=_csp_hash, thousands="{:,}".format)
    return environment.get_template("page.html")


def _csp_hash(source: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}"


class _Grid(NamedTuple):
    group: str
    checks: list[str]
    # The node's position in the report, the node, and its status for each check.
    rows: list[tuple[int, NodeReport, list[Status | None]]]


def _grids(report: Report) -> Iterator[_Grid]:
    groups: dict[str, list[tuple[int, NodeReport]]] = {}
    for position, node in enumerate(report.nodes):
        groups.setdefault(node.group, []).append((position, node))
    for group, nodes in groups.items():
        checks = list(dict.fromkeys(result.name for _, node in nodes for result in node.results))
        rows = []
        for position, node in sorted(nodes, key=lambda pair: severity_rank(pair[1].status)):
            statuses = {result.name: result.status for result in node.results}
            rows.append((position, node, [statuses.get(check) for check in checks]))
        yield _Grid(group, checks, rows)


class _Details:
    """The data that page.js shows on a click. Nodes share most texts, so each is stored once."""

    def __init__(self) -> None:
        self._texts: dict[str, int] = {}

    def of(self, report: Report) -> dict[str, object]:
        nodes = [self._node(node) for node in report.nodes]
        return {"texts": [printable_lines(text) for text in self._texts], "nodes": nodes}

    def _ids(self, *texts: str) -> list[int]:
        return [self._texts.setdefault(text, len(self._texts)) for text in texts]

    def _findings(self, findings: Iterable[Finding]) -> list[list[int]]:
        return [self._ids(f.severity, f.code, headline(f), f.hint) for f in findings]

    def _node(self, node: NodeReport) -> list[object]:
        results = [self._result(result) for result in node.results]
        return [*self._ids(node.name, node.status), self._findings(node.findings), results]

    def _result(self, result: Result) -> list[object]:
        pairs = ["ran on", result.ran_on] if result.ran_on else []
        pairs += ["measured", "twice"] if result.measured_again else []
        for part in result.not_checked:
            pairs += ["not checked", f"{part.subject}: {part.reason}"]
        for name, value in exact_facts(result.facts).items():
            pairs += [name, fact_text(value)]
        for measured in result.measurements:
            pairs += [describe(measured.name, measured.labels), show(measured.value, measured.unit)]
        heading = self._ids(result.name, result.status, result.summary)
        return [*heading, result.seconds, self._findings(result.findings), self._ids(*pairs)]

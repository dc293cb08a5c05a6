"""The report as one self-contained page. Without scripts, only its filters and details are lost."""

from __future__ import annotations

import base64
import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from importlib.resources import files

from fleetcheck.checks.lib.text import counted, markup, printable_lines, some
from fleetcheck.checks.observations import Finding
from fleetcheck.checks.units import show
from fleetcheck.coordinator.judge.facts import written
from fleetcheck.coordinator.judge.limits import describe
from fleetcheck.coordinator.outputs.plots import plots
from fleetcheck.coordinator.report.causes import Cause, causes, recheck, scope, tally, unjudged
from fleetcheck.coordinator.report.model import (
    STATUSES_WORST_FIRST,
    NodeReport,
    Report,
    Result,
    headline,
)

# Colour alone would not do for every reader.
_MARKS = {"pass": "✓", "warn": "!", "fail": "✗", "error": "?", "skip": "-"}
_MOST_SHOWN = 8
_MOST_FOLDED = 300


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _badge(status: str) -> str:
    return f'<span class="badge {status}">{status}</span>'


def _folded(items: Sequence[str]) -> str:
    """A list whose tail opens on a click."""
    head = "".join(f"<li>{item}</li>" for item in items[:_MOST_SHOWN])
    if len(items) <= _MOST_SHOWN:
        return f"<ul>{head}</ul>"
    tail = "".join(f"<li>{item}</li>" for item in items[_MOST_SHOWN:_MOST_FOLDED])
    if len(items) > _MOST_FOLDED:
        tail += f"<li>and {len(items) - _MOST_FOLDED:,} more, in the grid</li>"
    more = f"<summary>{len(items) - _MOST_SHOWN:,} more</summary>"
    return f"<ul>{head}</ul><details>{more}<ul>{tail}</ul></details>"


def _said_of(text: str, nodes: Sequence[str]) -> str:
    first, _, rest = text.partition("\n")
    who = f'<span class="who">{markup(some(nodes, 4))}</span> ' if nodes else ""
    return who + markup(first) + (f"<pre>{markup(rest)}</pre>" if rest else "")


def _header(report: Report) -> Iterator[str]:
    yield f'<header class="{report.verdict}"><h1><span id="verdict">{report.verdict.upper()}</span>'
    yield f' {markup(report.name)}</h1><p class="tally">{markup(tally(report))}</p>'
    yield f'<p class="quiet">{markup(report.started)}; {markup(scope(report))}</p>'
    for group in report.groups if len(report.groups) > 1 else ():
        counts = f"{group.passing:,} of {group.expected:,} pass, {group.min_passing:,} needed"
        yield f"<p>{_badge(group.verdict)} <b>{markup(group.name)}</b> {counts}</p>"
    yield "</header>"


def _cause(report: Report, cause: Cause) -> Iterator[str]:
    nodes = list(cause.nodes)
    who = f"{counted(len(nodes), 'node')}: {some(nodes, 12)}" if len(nodes) > 1 else some(nodes)
    yield f'<article class="cause {cause.severity}"><h3>{_badge(cause.severity)} '
    yield f'<code>{markup(cause.code)}</code> <span class="quiet">{markup(who)}</span></h3>'
    yield _folded(
        [_said_of(text, list(n) if n != cause.nodes else []) for text, n in cause.messages.items()]
    )
    for hint in list(cause.hints)[:3]:
        yield f"<p><b>Fix:</b> {markup(hint)}</p>"
    if command := recheck(report, cause):
        yield f'<p><b>Recheck:</b> <code class="command">{markup(command)}</code></p>'
    yield "</article>"


def _findings(report: Report) -> Iterator[str]:
    found = causes(report)
    yield '<section id="findings"><h2>Findings by cause</h2>'
    for cause in found:
        yield from _cause(report, cause)
    yield "" if found else '<p class="quiet">None.</p>'
    if notes := [_said_of(text, list(nodes)) for text, nodes in unjudged(report).items()]:
        yield f"<h3>Not checked</h3>{_folded(notes)}"
    if report.left_out:
        yield f"<h3>Left out</h3><p>{markup(some(report.left_out, 100))}</p>"
    yield "</section>"


def _row(node: NodeReport, checks: Iterable[str], index: int) -> str:
    statuses = {result.name: result.status for result in node.results}
    cells = "".join(
        f'<td class="{status}">{_MARKS[status]}' if (status := statuses.get(check)) else "<td>"
        for check in checks
    )
    name = f"<th><button>{markup(node.name)}</button>"
    whole = f'<td class="{node.status}">{node.status}'
    return f'<tr data-node="{index}" data-status="{node.status}">{name}{whole}{cells}\n'


def _grid(report: Report) -> Iterator[str]:
    counts = Counter(node.status for node in report.nodes)
    yield '<section id="grid"><h2>Nodes and checks</h2><p id="controls" hidden>'
    yield '<input id="search" type="search" placeholder="Filter by node" aria-label="Node name"> '
    for status in STATUSES_WORST_FIRST:
        if counts[status]:
            box = f'<input type="checkbox" value="{status}" checked>'
            yield f"<label>{box} {_badge(status)} {counts[status]:,}</label> "
    yield '<span id="shown" class="quiet"></span></p>'
    legend = ", ".join(f"{mark} {status}" for status, mark in _MARKS.items())
    yield f'<p class="quiet">Worst first. {legend}. Click a cell or a name for details.</p>'
    groups: dict[str, list[tuple[int, NodeReport]]] = {}
    for index, node in enumerate(report.nodes):
        groups.setdefault(node.group, []).append((index, node))
    for group, nodes in groups.items():
        checks = dict.fromkeys(result.name for _, node in nodes for result in node.results)
        heads = "".join(f"<th><span>{markup(check)}</span>" for check in checks)
        yield f"<h3>{markup(group)}</h3>" if len(groups) > 1 else ""
        yield f'<div class="scroll"><table><thead><tr><th>node<th>status{heads}<tbody>'
        for index, node in sorted(nodes, key=lambda n: STATUSES_WORST_FIRST.index(n[1].status)):
            yield _row(node, checks, index)
        yield "</table></div>"
    yield "</section>"


class _Details:
    """What a click shows, as JSON. Nodes mostly say the same, so each text is stored once."""

    def __init__(self) -> None:
        self._texts: dict[str, int] = {}

    def _ids(self, *texts: str) -> list[int]:
        return [self._texts.setdefault(text, len(self._texts)) for text in texts]

    def _findings(self, findings: Iterable[Finding]) -> list[list[int]]:
        return [self._ids(f.severity, f.code, headline(f), f.hint) for f in findings]

    def _result(self, result: Result) -> list[object]:
        rows = ["ran on", result.ran_on] if result.ran_on else []
        rows += ["measured", "twice"] if result.measured_again else []
        for part in result.not_checked:
            rows += ["not checked", f"{part.subject}: {part.reason}"]
        for name, value in result.facts.items():
            rows += [name, written(value)]
        for measured in result.measurements:
            rows += [describe(measured.name, measured.labels), show(measured.value, measured.unit)]
        about = self._ids(result.name, result.status, result.summary)
        return [*about, result.seconds, self._findings(result.findings), self._ids(*rows)]

    def of(self, report: Report) -> str:
        nodes = [
            [
                *self._ids(n.name, n.status),
                self._findings(n.findings),
                [*map(self._result, n.results)],
            ]
            for n in report.nodes
        ]
        data = {"texts": [printable_lines(text) for text in self._texts], "nodes": nodes}
        # Inside a script element, only `<` can change how the rest is parsed.
        return json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")


def _allowed(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def render(report: Report) -> str:
    style, script = _asset("page.css"), _asset("page.js")
    policy = f"default-src 'none'; style-src {_allowed(style)}; script-src {_allowed(script)}"
    parts = [
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{policy}; img-src data:">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        '<link rel="icon" href="data:,">',
        f"<title>{report.verdict.upper()} {markup(report.name)} - fleetcheck</title>",
        f"<style>{style}</style></head><body>",
        *_header(report),
        "<main>",
        *_findings(report),
        *(_grid(report) if report.nodes else ()),
        *plots(report),
        f'</main><footer class="quiet">fleetcheck {markup(report.version)}</footer>',
        '<aside id="details" hidden><button id="close">Close</button><div></div></aside>',
        f'<script id="data" type="application/json">{_Details().of(report)}</script>',
        f"<script>{script}</script></body></html>\n",
    ]
    return "".join(parts)

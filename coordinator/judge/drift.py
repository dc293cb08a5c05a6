"""Compares one check's facts across a group, and blames the minority."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fleetcheck.checks.base import FactInfo
from fleetcheck.checks.lib.text import some
from fleetcheck.checks.observations import Finding, NotChecked, Severity
from fleetcheck.coordinator.judge.facts import ABSENT, contrasted, parts, written
from fleetcheck.coordinator.report.codes import Code
from fleetcheck.coordinator.report.model import PASSING, Result
from fleetcheck.coordinator.spec.model import Entry
from fleetcheck.coordinator.spec.policy import Compare

# What is said of which node.
Remark = tuple[str, Finding | NotChecked]
# The nodes that have each value, the most common value first.
Sides = list[tuple[str, list[str]]]

_MOST_PARTS = 8
_MOST_SIDES = 4
# For facts that no kind declares, such as a command's.
_DIFFERS_BY_NATURE = re.compile(
    r"(^|[^a-z])([ug]uid|serial|hostname|pid|ip|mac|address|free|uptime|timestamp)(e?s)?($|[^a-z])",
    re.IGNORECASE,
)
_CORRUPT = "this is silent corruption unless it was meant: copy the files again, or test the GPU"


def drift(entry: Entry, results: Mapping[str, Result], compare: Compare) -> Iterator[Remark]:
    """`results` is by node."""
    # A check that did not finish may have left a fact half made; copies are no evidence.
    usable = {
        node: result
        for node, result in results.items()
        if result.status not in ("error", "skip") and result.ran_on is None
    }
    if compare.drift == "off" or len(usable) < 2:
        return
    for name in sorted({name for result in usable.values() for name in result.facts}):
        info = entry.check.facts.get(name)
        if not (info and info.drift == "ignore") and not compare.ignores(entry.name, name):
            yield from _Fact(entry.name, name, info, compare).judge(usable)


@dataclass(frozen=True)
class _Fact:
    check: str
    name: str
    info: FactInfo | None
    compare: Compare

    def judge(self, results: Mapping[str, Result]) -> Iterator[Remark]:
        among = self.info.among if self.info else ()
        cohorts: dict[tuple[str, ...], dict[str, Result]] = {}
        for node, result in results.items():
            if self.name in result.facts:
                key = tuple(written(result.facts.get(other)) for other in among)
                cohorts.setdefault(key, {})[node] = result
        for cohort in cohorts.values():
            if among and len(cohort) == 1:
                reason = f"no other node has the same {' and '.join(among)}"
                yield next(iter(cohort)), NotChecked(f"drift of {self.name}", reason)
            yield from self._judge_cohort(cohort)

    def _judge_cohort(self, cohort: Mapping[str, Result]) -> Iterator[Remark]:
        values = {node: result.facts[self.name] for node, result in cohort.items()}
        first = next(iter(values.values()))
        if all(value == first for value in values.values()):
            return
        sound = {node for node, result in cohort.items() if result.status in PASSING}
        blamed: Counter[str] = Counter()
        for part, texts in self._differing(values):
            if self.info is None and _is_individual(list(texts.values())):
                reason = "it differs on nearly every node, so it is taken to differ by nature"
                yield from ((node, NotChecked(f"drift of {part}", reason)) for node in texts)
                continue
            for node, finding in self._judge_part(part, texts, sound):
                blamed[node] += 1
                if blamed[node] <= _MOST_PARTS:
                    yield node, finding
        for node, count in blamed.items():
            if count > _MOST_PARTS:
                message = f"{count - _MOST_PARTS:,} more entries of {self.name} differ"
                yield node, self._finding(self.name, message, tied=False)

    def _differing(self, values: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, str]]]:
        """Each part on which the nodes disagree, with every node's text for it."""
        by_node = {node: dict(parts(self.name, value)) for node, value in values.items()}
        votes = Counter(pair for own in by_node.values() for pair in own.items())
        disputed = sorted({part for (part, _), count in votes.items() if count < len(values)})
        if self.info is None:
            disputed = [part for part in disputed if not _DIFFERS_BY_NATURE.search(part)]
        # Keys that differ by nature could be as many as the nodes.
        for part in [p for p in disputed if not self.compare.ignores(self.check, p)][:500]:
            yield part, {node: own.get(part, ABSENT) for node, own in by_node.items()}

    def _judge_part(
        self, part: str, texts: Mapping[str, str], sound: set[str]
    ) -> Iterator[tuple[str, Finding]]:
        # Nodes that failed the check must not outvote one that passed it.
        for passed in (True, False):
            sides = _sides({n: text for n, text in texts.items() if n in sound or not passed})
            if len(sides) < 2:
                continue
            tied = len(sides[0][1]) == len(sides[1][1])
            for side in sides if tied else sides[1:]:
                message = _tie(part, sides, side) if tied else _minority(part, sides[0], side)
                finding = self._finding(part, message, tied)
                yield from ((node, finding) for node in side[1] if (node in sound) == passed)

    def _finding(self, part: str, message: str, tied: bool) -> Finding:
        corrupt = self.info is not None and self.info.drift == "fail"
        severity: Severity = "fail" if corrupt or self.compare.drift == "fail" else "warn"
        action = "decide which side is right" if tied else "bring it in line with the others"
        hint = f"{action}, or list {self.check}.{self.name} under `compare: ignore`"
        return Code.FLEET_DRIFT.finding(
            message, severity=severity, subject=part, hint=_CORRUPT if corrupt else hint
        )


def _is_individual(texts: Sequence[str]) -> bool:
    distinct = len(set(texts))
    return distinct == len(texts) >= 3 or (len(texts) >= 8 and 2 * distinct > len(texts))


def _sides(texts: Mapping[str, str]) -> Sides:
    sides: dict[str, list[str]] = {}
    for node in sorted(texts):
        sides.setdefault(texts[node], []).append(node)
    return sorted(sides.items(), key=lambda side: (-len(side[1]), side[0]))


def _have(nodes: Sequence[str]) -> str:
    return f"{some(nodes, 4)} {'has' if len(nodes) == 1 else 'have'}"


def _with(part: str, text: str) -> str:
    return f"no {part}" if text == ABSENT else f"{part} {text}"


def _minority(part: str, most: tuple[str, list[str]], own: tuple[str, list[str]]) -> str:
    usual, odd = contrasted(most[0], own[0])
    pause = "," if len(own[1]) == 1 else ";"
    return f"{len(most[1]):,} nodes have {_with(part, usual)}{pause} {_have(own[1])} {odd}"


def _tie(part: str, sides: Sides, own: tuple[str, list[str]]) -> str:
    shown = sides[:_MOST_SIDES]
    shown = shown if any(side is own for side in shown) else [*shown[:-1], own]
    first, *others = contrasted(*(text for text, _ in shown))
    said = [f"{_have(shown[0][1])} {_with(part, first)}"]
    said += [f"{_have(nodes)} {text}" for (_, nodes), text in zip(shown[1:], others, strict=True)]
    more = f"; {len(sides) - len(shown):,} more values" if len(sides) > len(shown) else ""
    return f"no majority: {'; '.join(said)}{more}"

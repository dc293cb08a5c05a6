"""The keys of a spec, as written. Each is documented where it is declared."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Annotated, Any, Literal

from fleetcheck.checks.base import Level
from fleetcheck.checks.units import Parsed, Quantity, Seconds, parse_quantity
from fleetcheck.coordinator.spec.policy import CompareKeys, Strict, Waiver

VERSION = 1
_NAME = re.compile(r"\w[\w.:+@ -]{0,99}")


def _parse_name(written: object) -> str:
    if not isinstance(written, str) or not _NAME.fullmatch(written):
        raise ValueError(f"{written!r} is no name: use up to 100 letters, digits, _ . and -")
    return written


def _parse_count(written: object) -> int:
    if not re.fullmatch(r"[1-9]\d{0,8}", str(written).strip()):
        raise ValueError(f"{written!r} is not a whole number of 1 or more")
    return int(str(written))


def _parse_expect(written: object) -> int | tuple[str, ...]:
    if not isinstance(written, list):
        return _parse_count(written)
    if not written or not all(name and isinstance(name, str) for name in written):
        raise ValueError("write a number of nodes, or a list of their names")
    if pattern := next((name for name in written if re.search(r"[*?]", name)), None):
        raise ValueError(f"lists exact names; a pattern like {pattern!r} belongs in `select`")
    return tuple(dict.fromkeys(written))


@dataclass(frozen=True)
class MinPassing:
    """A number of nodes, or a share of those expected."""

    count: int = 0
    share: Fraction = Fraction(0)

    def of(self, expected: int) -> int:
        return self.count or math.ceil(self.share * expected)


ALL = MinPassing(share=Fraction(1))


def _parse_min_passing(written: object) -> MinPassing:
    text = str(written).strip()
    if text == "all":
        return ALL
    if re.fullmatch(r"[1-9]\d{0,8}", text):
        return MinPassing(count=int(text))
    percent = re.fullmatch(r"(\d{1,3}(?:\.\d{1,9})?)\s*%", text)
    if percent and 0 < Fraction(percent[1]) <= 100:
        return MinPassing(share=Fraction(percent[1]) / 100)
    raise ValueError(
        f"{written!r} is not a number of nodes (1 or more), a share such as 90%, or all"
    )


Name = Annotated[str, Parsed(_parse_name, "name")]
Count = Annotated[int, Parsed(_parse_count, "count")]
Bound = Annotated[Quantity, Parsed(parse_quantity, "quantity")]


@dataclass(frozen=True, kw_only=True)
class Limit(Strict):
    """Bounds on every measurement of one name that has the labels in `where`."""

    where: dict[str, str] = field(default_factory=dict)
    """Labels that a measurement must have for this limit to apply."""
    min: Bound | None = None
    """The least value that passes."""
    max: Bound | None = None
    """The greatest value that passes."""

    def __post_init__(self) -> None:
        if self.min is None and self.max is None:
            raise ValueError("a limit needs `min` or `max`")
        if self.min and self.max and self.min.value > self.max.value:
            raise ValueError("`min` is above `max`, so nothing could pass")


@dataclass(frozen=True, kw_only=True)
class Process(Strict):
    """How a check's process is started."""

    python: str | None = None
    """The interpreter on the node, or `built:NAME` for the one that a `build` check made."""
    env: dict[str, str] = field(default_factory=dict)
    """Variables to set before that interpreter starts."""

    def __post_init__(self) -> None:
        if self.python is not None and not self.python.strip():
            raise ValueError("`python` is an empty path")
        if bad := [name for name in self.env if not re.fullmatch(r"[^=\0\s]+", name)]:
            raise ValueError(f"{bad[0]!r} in `env` is no variable name; write NAME: value")


@dataclass(frozen=True, kw_only=True)
class CheckKeys(Process):
    """What every check takes, beside its kind's own options."""

    check: str
    """The kind, or `my_package.module:MyCheck` for one of your own."""
    name: Name | None = None
    """Unique on a node. Default: the kind."""
    timeout: Seconds | None = None
    """How long it may run, not counting any wait for its turn. Default: the kind's."""
    severity: Literal["fail", "warn"] = "fail"
    """`warn` turns its failures into warnings. Errors stay errors."""
    level: Level | None = None
    """The level from which it runs. Default: the kind's."""
    needs: tuple[str, ...] = ()
    """Checks, by name, that must pass or warn first. Otherwise this one is skipped."""
    limits: dict[str, tuple[Limit, ...]] = field(default_factory=dict)
    """Bounds on its measurements, by name."""
    once: bool = False
    """For shared storage: one node runs it, and the result counts for the whole group."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.timeout == 0:
            raise ValueError("`timeout` must be above zero")
        if empty := [name for name, limits in self.limits.items() if not limits]:
            raise ValueError(f"`{empty[0]}` under `limits` lists no limit")


@dataclass(frozen=True, kw_only=True)
class Selector(Strict):
    """A node is selected if it meets every key given."""

    labels: dict[str, str] = field(default_factory=dict)
    """Ray labels that it must have."""
    nodes: tuple[str, ...] = ("*",)
    """Names or patterns such as `gpu-*`, of which it must match one."""
    head: bool | None = None
    """`false` leaves the head node out; `true` selects only it."""

    def __post_init__(self) -> None:
        if not self.nodes or not all(self.nodes):
            raise ValueError("`nodes` is empty; leave it out to select every node")


@dataclass(frozen=True, kw_only=True)
class GroupKeys(Process):
    """A group of like nodes."""

    select: Selector | None = None
    """Which nodes belong to it. Default: all."""
    expect: Annotated[int | tuple[str, ...], Parsed(_parse_expect, "count or names")] | None = None
    """How many nodes there should be, or their names."""
    min_passing: Annotated[MinPassing, Parsed(_parse_min_passing, "count or share")] | None = None
    """How many must pass: a number, a share such as `90%` (rounded up), or `all`, the default."""
    compare: CompareKeys | None = None
    """How its nodes are compared with each other and with a baseline."""
    waivers: tuple[Waiver, ...] = ()
    """Known failures that only warn, each until its date."""
    checks: tuple[Any, ...] = ()
    """The checks to run on each of its nodes."""


@dataclass(frozen=True, kw_only=True)
class SpecKeys(GroupKeys):
    """The top level."""

    version: Count = VERSION
    """The spec format, 1."""
    name: str | None = None
    """Shown in the verdict. Default: the file's name."""
    max_parallel: Count | None = None
    """How many nodes may work at once. Default: all."""
    groups: dict[str, Any] = field(default_factory=dict)
    """Groups by name. Without any, there is one, called `all`."""

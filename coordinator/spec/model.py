"""A valid spec, with its defaults applied."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from fleetcheck.checks.base import Check, Level
from fleetcheck.coordinator.spec.keys import ALL, Limit, MinPassing, Selector
from fleetcheck.coordinator.spec.policy import Compare, Waiver


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One check as a group runs it."""

    name: str
    check: Check
    level: Level
    timeout: float
    severity: Literal["fail", "warn"] = "fail"
    needs: tuple[str, ...] = ()
    limits: Mapping[str, tuple[Limit, ...]] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)
    python: str | None = None
    once: bool = False

    @property
    def kind(self) -> str:
        return self.check.kind


@dataclass(frozen=True, kw_only=True)
class Group:
    name: str
    select: Selector = field(default_factory=Selector)
    expect: int | tuple[str, ...] | None = None
    min_passing: MinPassing = ALL
    compare: Compare = field(default_factory=Compare)
    waivers: tuple[Waiver, ...] = ()
    entries: tuple[Entry, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Spec:
    """What `load_spec` returns and `run` takes. Its attributes are internal."""

    name: str
    groups: tuple[Group, ...]
    max_parallel: int | None = None
    # The arguments of `fleetcheck run` that name this spec.
    arguments: tuple[str, ...] = ()
    # The user's own kinds, by top-level module: where each is on this machine.
    user_modules: Mapping[str, str] = field(default_factory=dict)
    secrets: tuple[str, ...] = field(default=(), repr=False)
    # As read, with variables expanded.
    document: Mapping[str, Any] = field(default_factory=dict, repr=False)

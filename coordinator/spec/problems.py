"""Collects what is wrong with a spec, to report all of it at once."""

from __future__ import annotations

from dataclasses import dataclass, field

from fleetcheck.agent.secrets import redactor
from fleetcheck.checks.observations import Finding
from fleetcheck.coordinator.errors import UsageError
from fleetcheck.coordinator.report.codes import Code

# The keys and list positions that lead to a value.
Where = tuple[str | int, ...]


def key_name(where: Where) -> str:
    """The innermost key, quoted for a message."""
    keys = [part for part in where if isinstance(part, str)]
    return f"`{keys[-1]}`" if keys else "the spec"


def _key_path(where: Where) -> str:
    """Write `groups.big.checks[0]`."""
    return "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in where).removeprefix(".")


@dataclass
class Problems:
    source: str
    # For a spec that has no lines, a message starts with the path of the key.
    show_key_paths: bool = False
    lines: dict[Where, int] = field(default_factory=dict)
    secrets: set[str] = field(default_factory=set)
    _found: dict[tuple[int, str], None] = field(default_factory=dict)
    _unreadable: set[Where] = field(default_factory=set)
    _warnings: dict[tuple[str, str, str], None] = field(default_factory=dict)

    def at_line(self, line: int, message: str) -> None:
        self._found[line, message] = None

    def add(self, where: Where, message: str) -> None:
        """Record a problem at the deepest part of `where` that the spec has."""
        prefixes = [where[:length] for length in range(len(where), -1, -1)]
        if self.show_key_paths and where:
            message = f"{_key_path(where)}: {message}"
        if self._unreadable.isdisjoint(prefixes):
            self.at_line(next((self.lines[p] for p in prefixes if p in self.lines), 0), message)

    def warn(self, where: Where, message: str, hint: str) -> None:
        """Record something doubtful. The spec still loads; `validate` and every run show it."""
        prefixes = (where[:length] for length in range(len(where), -1, -1))
        line = next((self.lines[p] for p in prefixes if p in self.lines), 0)
        place = f"{self.source}:{line}" if line else self.source
        if self.show_key_paths and where:
            place += f": {_key_path(where)}"
        self._warnings[place, message, hint] = None

    def warnings(self) -> tuple[Finding, ...]:
        redact = redactor(self.secrets)
        return tuple(
            Code.SPEC_DOUBTFUL.finding(redact(message), subject=redact(place), hint=redact(hint))
            for place, message, hint in self._warnings
        )

    def give_up_on(self, where: Where, message: str) -> None:
        """Record a problem, and ignore any later one about the same value."""
        self.add(where, message)
        self._unreadable.add(where)

    def position(self, where: Where) -> str:
        return f"on line {self.lines[where]}" if where in self.lines else f"at {_key_path(where)}"

    def error(self) -> UsageError:
        text = "\n".join(
            f"{self.source}:{line}: {message}" if line else f"{self.source}: {message}"
            for line, message in sorted(self._found, key=lambda problem: problem[0])
        )
        return UsageError(redactor(self.secrets)(text))

    def __bool__(self) -> bool:
        return bool(self._found)

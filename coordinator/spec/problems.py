"""Collects what is wrong with a spec, each with its line, to report all of it at once."""

from __future__ import annotations

from dataclasses import dataclass, field

from fleetcheck.agent.secrets import redactor
from fleetcheck.coordinator.errors import UsageError

# The keys and list positions that lead to a value.
Where = tuple[str | int, ...]


@dataclass
class Problems:
    file: str
    lines: dict[Where, int] = field(default_factory=dict)
    secrets: set[str] = field(default_factory=set)
    _found: dict[tuple[int, str], None] = field(default_factory=dict)
    _unreadable: set[Where] = field(default_factory=set)

    def at_line(self, line: int, message: str) -> None:
        self._found[line, message] = None

    def add(self, where: Where, message: str) -> None:
        """Record a problem at the deepest part of `where` that the file has."""
        prefixes = [where[:length] for length in range(len(where), -1, -1)]
        if self._unreadable.isdisjoint(prefixes):
            self.at_line(next((self.lines[p] for p in prefixes if p in self.lines), 0), message)

    def give_up_on(self, where: Where, message: str) -> None:
        """Record a problem that would make any other about this value noise."""
        self.add(where, message)
        self._unreadable.add(where)

    def error(self) -> UsageError:
        text = "\n".join(
            f"{self.file}:{line}: {message}" if line else f"{self.file}: {message}"
            for line, message in sorted(self._found, key=lambda problem: problem[0])
        )
        return UsageError(redactor(self.secrets)(text))

    def __bool__(self) -> bool:
        return bool(self._found)

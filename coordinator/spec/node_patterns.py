"""Lists of node names and patterns, as in `select`, waivers and `--nodes`. `!` excludes."""

from __future__ import annotations

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

EXCLUDE = "!"


def fits(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def inclusions(patterns: Sequence[str]) -> list[str]:
    return [pattern for pattern in patterns if not pattern.startswith(EXCLUDE)]


def exclusions(patterns: Sequence[str]) -> list[str]:
    return [pattern[1:] for pattern in patterns if pattern.startswith(EXCLUDE)]


def is_excluded(name: str, patterns: Sequence[str]) -> bool:
    return any(fits(name, pattern) for pattern in exclusions(patterns))


def matches(name: str, patterns: Sequence[str]) -> bool:
    """A list that includes nothing stands for every node that it does not exclude."""
    included = any(fits(name, pattern) for pattern in inclusions(patterns) or ["*"])
    return included and not is_excluded(name, patterns)


def is_exact(pattern: str) -> bool:
    return not re.search(r"[*?\[]", pattern)


def exact_names(patterns: Sequence[str]) -> list[str]:
    """The nodes that the list asks for by name."""
    named = dict.fromkeys(filter(is_exact, inclusions(patterns)))
    return [name for name in named if not is_excluded(name, patterns)]

"""Lists of node names and patterns, as in `select`, waivers and `--nodes`. `!` excludes."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase, translate
from functools import lru_cache

EXCLUDE = "!"
# Each is compiled, and tried on every name.
_MAX_WILDCARD_PATTERNS = 1000


def fits(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def inclusions(patterns: Sequence[str]) -> list[str]:
    return [pattern for pattern in patterns if not pattern.startswith(EXCLUDE)]


def exclusions(patterns: Sequence[str]) -> list[str]:
    return [pattern[1:] for pattern in patterns if pattern.startswith(EXCLUDE)]


@lru_cache(maxsize=256)
def _fits_any(patterns: tuple[str, ...]) -> Callable[[str], bool]:
    names = set(patterns)
    wildcards = re.compile("|".join(translate(p) for p in names if not is_exact(p)) or "(?!)")
    return lambda name: name in names or bool(wildcards.match(name))


def is_excluded(name: str, patterns: Sequence[str]) -> bool:
    return _fits_any(tuple(exclusions(patterns)))(name)


@lru_cache(maxsize=256)
def matcher(patterns: tuple[str, ...]) -> Callable[[str], bool]:
    """A list that includes nothing stands for every node that it does not exclude."""
    included = _fits_any(tuple(inclusions(patterns)) or ("*",))
    excluded = _fits_any(tuple(exclusions(patterns)))
    return lambda name: included(name) and not excluded(name)


def matches(name: str, patterns: Sequence[str]) -> bool:
    return matcher(tuple(patterns))(name)


def limit_wildcards(patterns: Sequence[str]) -> None:
    if sum(not is_exact(pattern) for pattern in patterns) > _MAX_WILDCARD_PATTERNS:
        raise ValueError(
            f"`nodes` has more than {_MAX_WILDCARD_PATTERNS:,} patterns with wildcards"
        )


def is_exact(pattern: str) -> bool:
    return "*" not in pattern and "?" not in pattern and "[" not in pattern


def exact_names(patterns: Sequence[str]) -> list[str]:
    """The nodes that the list asks for by name."""
    named = dict.fromkeys(filter(is_exact, inclusions(patterns)))
    return list(filter(matcher(tuple(patterns)), named))

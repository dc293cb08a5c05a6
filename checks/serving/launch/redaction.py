"""Takes keys and tokens out of a command. No rule needs one, so none is kept, however short."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from fleetcheck.checks.serving.launch.shell import variables_in

# It needs no quotation marks in a command.
_REDACTED = "REDACTED"
_NAME = (
    r"[\w.-]*(?:(?:api|access|secret|\b|_)key|token|secrets?|pass(?:word|wd|phrase)|_pass"
    r"|credentials?)"
)
_FLAG = re.compile(rf"-{_NAME}|-hft|--api[-_]ke?|--hf[-_]to(ke?)?", re.IGNORECASE)
_VARIABLE = re.compile(rf"{_NAME}(_\w*)?", re.IGNORECASE)
# In a JSON value, a URL, and an HTTP header.
_INNER = re.compile(
    r'((?:key|token|secret|password)"\s*:\s*")[^"]+'
    r"|(://[^/\s:@]*:)[^/\s@]+(?=@)"
    r"|([?&][\w-]{0,40}(?:key|token|signature|credential|sig)=)[^&\s\"]+"
    r"|(\b(?:Bearer|Basic)(?: |%20))[^\s,\"]+",
    re.IGNORECASE,
)
_MAX_NAME_LENGTH = 200


def without_secrets(
    variables: Mapping[str, str], arguments: Sequence[str]
) -> tuple[dict[str, str], tuple[str, ...]]:
    """A variable is a secret by its name, or because a secret is taken from it."""
    shown = _hide_in_words(arguments)
    hidden = _lost_variables(arguments, shown)
    kept = {}
    for name, value in reversed(list(variables.items())):
        words = value.split(" ")
        is_secret = name in hidden or _names(_VARIABLE, name)
        kept[name] = _REDACTED if is_secret else _masked(" ".join(_hide_in_words(words)))
        hidden |= _lost_variables([value], [kept[name]])
    return {name: kept[name] for name in variables}, tuple(shown)


def _lost_variables(before: Sequence[str], after: Sequence[str]) -> set[str]:
    return variables_in(" ".join(before)) - variables_in(" ".join(after))


def _hide_in_words(words: Sequence[str]) -> list[str]:
    shown: list[str] = []
    hides = False
    for word in words:
        flag, equals, _ = word.partition("=")
        # A key may start with a dash, so the first word after its flag is always hidden.
        follows_flag = hides and shown[-1] != _REDACTED
        # A variable after the key may hold more flags.
        is_value = not word.startswith(("-", "$")) or (follows_flag and word[:2] != "--")
        if hides and is_value:
            shown.append(_REDACTED)
        elif _names(_FLAG, flag):
            shown.append(f"{flag}={_REDACTED}" if equals else flag)
            hides = not equals
        else:
            shown.append(_masked(word))
            hides = False
    return shown


def _names(pattern: re.Pattern[str], name: str) -> bool:
    return pattern.fullmatch(name[:_MAX_NAME_LENGTH]) is not None


def _masked(word: str) -> str:
    return _INNER.sub(lambda match: match[match.lastindex or 0] + _REDACTED, word)

"""Keeps the values of variables that are named like secrets out of every output."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping

# Whole words only: TOKENIZERS_PARALLELISM and MAX_TOKENS are no secrets, nor is TOKEN_PATH.
_SECRET_NAME = re.compile(
    r"(TOKEN|SECRETS?|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|(^|_|API)KEY|(^|_)PASS)"
    r"(?![A-Z])(?!.*_(PATH|FILE|DIR)$)",
    re.IGNORECASE,
)
# Replacing `1` or `true` would garble a report and hide nothing.
_SHORTEST = 6
REDACTED = "[redacted]"


def secret_values(variables: Mapping[str, str]) -> set[str]:
    return {
        value
        for name, value in variables.items()
        if len(value) >= _SHORTEST and _SECRET_NAME.search(name)
    }


def redactor(secrets: Iterable[str]) -> Callable[[str], str]:
    longest_first = sorted(secrets, key=len, reverse=True)

    def redact(text: str) -> str:
        for secret in longest_first:
            text = text.replace(secret, REDACTED)
        return text

    return redact

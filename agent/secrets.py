"""Keeps the values of variables that are named like secrets out of every output."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping

# Whole words only: TOKENIZERS_PARALLELISM, MAX_TOKENS and TOKEN_PATH are not secrets.
_SECRET_NAME = re.compile(
    r"(TOKEN|SECRETS?|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|(^|_|API)KEY|(^|_)PASS)"
    r"(?![A-Z])(?!.*_(PATH|FILE|DIR)$)",
    re.IGNORECASE,
)
# Replacing `1` or `true` would garble a report and hide nothing.
_MIN_SECRET_LENGTH = 6
REDACTED = "[redacted]"


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def secret_values(variables: Mapping[str, str]) -> set[str]:
    return {
        value
        for name, value in variables.items()
        if len(value) >= _MIN_SECRET_LENGTH and is_secret_name(name)
    }


def redactor(secrets: Iterable[str]) -> Callable[[str], str]:
    longest_first = sorted(secrets, key=len, reverse=True)

    def redact(text: str) -> str:
        for secret in longest_first:
            text = text.replace(secret, REDACTED)
        return text

    return redact

"""Reads a command as a Kubernetes manifest, a Compose file or a Dockerfile has it."""

from __future__ import annotations

import re
import textwrap
from itertools import chain

from fleetcheck.checks.lib.vendored import import_vendored
from fleetcheck.checks.serving.launch.shell import MAX_LENGTH, split_commands

_KEYS = ("entrypoint", "command", "args")
_START = re.compile(r"""\s*(?:(?:CMD|ENTRYPOINT)\s*)?(?=\[\s*["']|- |(?:[a-z]\w*):\s)""")


def manifest_words(text: str) -> list[str] | None:
    """A list, or a container's `env`, `command` and `args`. None if it is a shell's text."""
    start = _START.match(text)
    if not start or len(text) > MAX_LENGTH:
        return None
    yaml = import_vendored("yaml")
    document = textwrap.dedent(text if start[0].isspace() else text[start.end() :])
    try:
        # This loader leaves every value as it was written.
        found = yaml.load(document, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        raise ValueError("the command looks like YAML, but is not valid") from None
    if isinstance(found, list) and len(found) == 1 and isinstance(found[0], dict):
        (found,) = found
    words = _container_words(found) if isinstance(found, dict) else found
    if not all(isinstance(word, str) for word in words):
        raise ValueError("the command must be a list of words, or have `command` and `args`")
    return list(map(str, words))


def _container_words(container: dict[str, object]) -> list[object]:
    env = container.get("env")
    words: list[object] = [
        f"{entry.get('name')}={entry['value']}"
        for entry in (env if isinstance(env, list) else ())
        if isinstance(entry, dict) and all(isinstance(entry.get(k), str) for k in ("name", "value"))
    ]
    for part in filter(None, map(container.get, _KEYS)):
        # Compose splits a text into words, as a shell would.
        words += part if isinstance(part, list) else chain(*split_commands(_text(part)))
    return words


def _text(value: object) -> str:
    return value if isinstance(value, str) else ""

"""Expands `${VAR}` and `${VAR:-default}`; `$${` stands for a literal `${`."""

from __future__ import annotations

import re
from collections.abc import Mapping

from fleetcheck.coordinator.errors import did_you_mean

_MAX_ERRORS = 10
_MAX_NESTING = 20
_BRACE = re.compile("[{}]")
_OPENING = re.compile(r"\$\$\{|\$\{")
_REFERENCE = re.compile(r"([A-Za-z_]\w*)(?::-(.*))?", re.DOTALL | re.ASCII)


def expand(text: str, variables: Mapping[str, str]) -> str:
    """Raises ValueError, naming every variable that is unset. Values are never expanded again."""
    pieces, errors, at = [], [], 0
    while opening := _OPENING.search(text, at):
        pieces.append(text[at : opening.start()])
        at = opening.end()
        if opening[0] == "$${":
            pieces.append("${")
            continue
        end = _closing_brace(text, at)
        try:
            pieces.append(_value(text[at:end], variables))
        except ValueError as error:
            errors.append(str(error))
        if len(errors) >= _MAX_ERRORS:
            break
        at = end + 1
    if errors:
        raise ValueError("; ".join(errors))
    return "".join(pieces) + text[at:]


def _closing_brace(text: str, start: int) -> int:
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.start()
        if depth > _MAX_NESTING:
            raise ValueError(f"`${{` holds braces nested more than {_MAX_NESTING} deep")
    raise ValueError("`${` is never closed; write `$${` for a literal one")


def _value(reference: str, variables: Mapping[str, str]) -> str:
    match = _REFERENCE.fullmatch(reference)
    if not match:
        raise ValueError(
            f"cannot read ${{{reference}}}: write ${{NAME}} or ${{NAME:-default}}, "
            "or `$${` to leave it to a shell"
        )
    name, default = match.groups()
    if default is not None:
        return variables.get(name) or expand(default, variables)
    if name not in variables:
        nearest = did_you_mean(name, variables)
        advice = (
            nearest if "did you mean" in nearest else f"; set it, or write ${{{name}:-default}}"
        )
        raise ValueError(f"the variable {name} is not set{advice}")
    return variables[name]

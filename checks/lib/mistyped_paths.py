"""Recognises a path that is missing because of how it was typed, and not because of the node."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

from fleetcheck.checks.observations import Finding

_VARIABLE = re.compile(r"\$([A-Za-z_]\w*)", re.ASCII)
# As Kubernetes, Helm, Jinja and Windows write a variable.
_OTHER_VARIABLE = re.compile(r"\$\(\w+\)|\{\{[^{}]{1,100}\}\}|%[A-Z_]{2,}%", re.ASCII)
# `Path` turns `s3://` into `s3:/`.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]{1,20}):/")


def path_mistake(path: str) -> tuple[str, str] | None:
    """What is probably wrong with the path, and what to do."""
    if variable := _VARIABLE.search(path):
        return f"{variable[0]} is not expanded without braces", f'write "${{{variable[1]}}}"'
    if variable := _OTHER_VARIABLE.search(path):
        return f"{variable[0]} was never filled in", 'write the path, or a variable as "${NAME}"'
    if url := _URL.match(path):
        message = f"{url[1]}:// is a URL, and fleetcheck reads only the node's own files"
        return message, "give the path where the node downloads or mounts it"
    return None


def with_real_cause(missing: Finding, path: Path | str) -> Finding:
    if mistake := path_mistake(str(path)):
        subject = re.sub(f"^{_URL.pattern}(?!/)", r"\1://", missing.subject)
        return replace(
            missing, subject=subject, message=mistake[0], hint=mistake[1], action="fix_spec"
        )
    return missing

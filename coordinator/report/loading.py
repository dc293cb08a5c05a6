"""Reads a saved report."""

from __future__ import annotations

import codecs
import os
import sys
from collections import Counter
from datetime import datetime
from typing import Any

from pydantic import ValidationError
from pydantic_core import from_json

from fleetcheck.coordinator.errors import UsageError
from fleetcheck.coordinator.report.model import SCHEMA, Report, report_adapter

STDIN = "-"
_ADVICE = "`fleetcheck run --json FILE` writes one"
# Enough of a file to tell that it is no JSON object, before reading gigabytes of it.
_OPENING = 4096
_LONGEST_RUN = 1e9
_UTF16 = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def load_report(path: str | os.PathLike[str]) -> Report:
    """Read a report that `--json` wrote; `-` is stdin. Raises UsageError."""
    name = os.fspath(path)
    if not name:
        raise UsageError("the report's path is empty")
    if name == STDIN:
        return parse_report(sys.stdin.buffer.read(), "stdin")
    try:
        with open(name, "rb") as file:
            content = file.read(_OPENING)
            if content.startswith(_UTF16) or _plain(content).lstrip()[:1] in (b"{", b""):
                content += file.read()
    except OSError as error:
        raise UsageError(f"{name}: cannot read the report: {error.strerror}") from None
    return parse_report(content, name)


def parse_report(content: bytes, origin: str) -> Report:
    """`origin` names the content in errors. Raises UsageError."""
    try:
        return _parse(_plain(content))
    except ValueError as error:
        raise UsageError(f"{origin}: {error}") from None


def _plain(content: bytes) -> bytes:
    # PowerShell's `>` writes UTF-16.
    if content.startswith(_UTF16):
        return content.decode("utf-16", "replace").encode()
    return content.removeprefix(codecs.BOM_UTF8)


def _parse(content: bytes) -> Report:
    document = _document(content)
    _require_known_schema(document)
    try:
        report = report_adapter().validate_python(document)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise ValueError(f"the report is damaged at {place}: {first['msg']}") from None
    _require_consistent(report)
    return report


def _document(content: bytes) -> Any:
    opening = content[:_OPENING].lstrip()
    if not opening:
        raise ValueError("it is empty, so the run may not have ended")
    if not opening.startswith(b"{"):
        raise ValueError(f"not a fleetcheck report, which is a JSON object; {_ADVICE}")
    try:
        return from_json(content, allow_inf_nan=False)
    except ValueError as error:
        if str(error).startswith("EOF"):
            raise ValueError(
                f"the report is cut short after {len(content):,} bytes; copy it again"
            ) from None
        raise ValueError(f"not a fleetcheck report, or a damaged one: {error}") from None


def _require_known_schema(document: dict[str, Any]) -> None:
    schema = document.get("schema")
    if type(schema) is int and schema > SCHEMA:
        raise ValueError(
            f"this is a schema {schema} report, and this fleetcheck reads up to {SCHEMA}; "
            "upgrade fleetcheck"
        )
    lacking = [key for key in ("schema", "verdict", "groups", "nodes") if key not in document]
    if lacking:
        raise ValueError(f"not a fleetcheck report: it has no `{lacking[0]}`; {_ADVICE}")
    if type(schema) is not int or schema < 1:
        raise ValueError(f"not a fleetcheck report: its `schema` is {schema!r:.40}")


def _require_consistent(report: Report) -> None:
    try:
        datetime.fromisoformat(report.started.replace("Z", "+00:00")).timestamp()
    except (ValueError, OverflowError):
        raise ValueError(f"the report is damaged: {report.started!r:.40} is no time") from None
    for seconds in (report.seconds, *(r.seconds for node in report.nodes for r in node.results)):
        if not 0 <= seconds < _LONGEST_RUN:
            raise ValueError(f"the report is damaged: {seconds} is no duration")
    for group in report.groups:
        if not all(0 <= n < 1 << 32 for n in (group.expected, group.passing, group.min_passing)):
            raise ValueError(f"the report is damaged: group {group.name} has impossible counts")
    # A name that two groups both expect and lack is listed under each.
    for (name, _), count in Counter((node.name, node.group) for node in report.nodes).items():
        if count > 1:
            raise ValueError(f"the report is damaged: it lists node {name} twice")
    for node in report.nodes:
        if len({result.name for result in node.results}) < len(node.results):
            raise ValueError(f"the report is damaged: it lists a check of {node.name} twice")

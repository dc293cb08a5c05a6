"""`fleetcheck init`."""

from __future__ import annotations

import os
import shlex
import signal
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Annotated

from typer import Exit, Option

from fleetcheck.agent.secrets import redactor, secret_values
from fleetcheck.checks.lib.text import counted, printable, some
from fleetcheck.coordinator.audit.dispatch import Job
from fleetcheck.coordinator.audit.rounds import Watcher
from fleetcheck.coordinator.audit.run import Target, audit
from fleetcheck.coordinator.cli import options
from fleetcheck.coordinator.commands.init.draft import Draft, draft
from fleetcheck.coordinator.commands.init.survey import Question, unsurveyed
from fleetcheck.coordinator.commands.signals import stop_on
from fleetcheck.coordinator.errors import UsageError
from fleetcheck.coordinator.outputs.files import STDOUT, require_writable, write_atomically
from fleetcheck.coordinator.outputs.progress import progress
from fleetcheck.coordinator.plan import make_plan
from fleetcheck.coordinator.report.causes import Cause, causes
from fleetcheck.coordinator.report.model import EXIT_CODES, Filters, Report, Result
from fleetcheck.coordinator.report.text import cause_lines

_EXISTS = "{} exists; pass --force to replace it, or --out to name another file"


class _Surveying(Watcher):
    """Shows progress, but no failures: the survey asks for packages that few nodes have."""

    def __init__(self, shown: Watcher) -> None:
        self._shown = shown

    def begin(self, nodes: int, checks: int) -> None:
        self._shown.begin(nodes, checks)

    def result(self, node: str, result: Result) -> None:
        self._shown.result(node, replace(result, status="pass"))

    def tick(self, running: Callable[[], Sequence[Job]]) -> None:
        self._shown.tick(running)


def init(
    model: Annotated[
        str | None, Option("--model", metavar="PATH_OR_HUB_ID", help="A model that nodes serve.")
    ] = None,
    python: Annotated[
        str | None, Option("--python", metavar="PATH", help="The nodes' serving interpreter.")
    ] = None,
    package: Annotated[
        list[str] | None,
        Option("--package", metavar="NAME,...", help="More packages to pin than the usual ones."),
    ] = None,
    address: options.Address = None,
    local: options.Local = False,
    out: Annotated[
        str, Option("--out", "-o", metavar="FILE", help="The spec to write, or - for stdout.")
    ] = "fleetcheck.yaml",
    force: Annotated[bool, Option("--force", help="Replace that file if it exists.")] = False,
) -> None:
    """Survey the live fleet and write a spec that pins it. Exits 1 if it found a fault."""
    target = Target(address, local)
    if out != STDOUT and not force and (os.path.isfile(out) or os.path.islink(out)):
        raise UsageError(_EXISTS.format(out))
    require_writable(out)
    question = _question(model, python, package or [])
    plan = make_plan(question.spec(), Filters())
    with (
        stop_on(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as stop,
        progress(sys.stderr) as shown,
    ):
        survey = replace(audit(plan, target, _Surveying(shown), stop), command=())
    if (unknown := unsurveyed(survey)) or survey.partial or not survey.nodes:
        _say(f"error: could not survey {some(unknown) or 'the fleet'}, so nothing was written")
        _show(survey, [cause for cause in causes(survey) if cause.severity == "error"])
        raise Exit(EXIT_CODES["error"])
    drafted = draft(question, survey)
    try:
        write_atomically(out, drafted.text, overwrite=force)
    except FileExistsError:
        raise UsageError(_EXISTS.format(out)) from None
    raise Exit(_conclude(survey, drafted, out, target))


def _question(model: str | None, python: str | None, packages: list[str]) -> Question:
    for flag, value in (("--model", model), ("--python", python)):
        if value is not None and not value.strip():
            raise UsageError(f"{flag} is empty")
    if model is not None and os.path.lexists(model):
        model = os.path.abspath(model)
    if python is not None and os.sep in python and not python.startswith("~"):
        python = os.path.abspath(python)
    names = tuple(name.strip() for text in packages for name in text.split(","))
    return Question(model, python, names)


def _say(text: str) -> None:
    print(printable(redactor(secret_values(os.environ))(text)).rstrip(), file=sys.stderr)


def _show(report: Report, found: Sequence[Cause]) -> None:
    for cause in found:
        for line in ([], *cause_lines(report, cause)):
            _say("".join(text for text, _ in line))


def _conclude(survey: Report, drafted: Draft, out: str, target: Target) -> int:
    where = "the spec" if out == STDOUT else out
    _say(f"wrote {where} for {counted(len(survey.nodes), 'node')} ({survey.via})")
    for remark in drafted.remarks:
        _say(f"note: {remark}")
    found = causes(replace(survey, nodes=drafted.kept))
    _show(survey, found)
    if any(cause.severity != "warn" for cause in found):
        _say("")
        _say("The spec fails until these faults are mended or waived.")
        return EXIT_CODES["fail"]
    if out != STDOUT:
        _say(f"next: {shlex.join(['fleetcheck', 'run', out, *target.arguments])}")
    return 0

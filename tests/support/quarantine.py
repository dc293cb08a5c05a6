"""Reports to quarantine from, and the two commands run in this process."""

import contextlib
import io
import itertools
from dataclasses import replace

from fleetcheck.checks.observations import Finding
from fleetcheck.coordinator.cli.app import run_command
from tests.support.cli import Ran
from tests.support.fleets import HOSTILE, group_of, judge

BROKEN = Finding("command.failed", message="exited with 1")
HOSTILE_FAULT = replace(BROKEN, subject="\"GPU\" 0 | [node=x] 'a'", message=HOSTILE)
_seconds = itertools.count()


def report_of(nodes, failing=(), finding=BROKEN):
    """Each report is a second newer than the one before."""
    minutes, seconds = divmod(next(_seconds), 60)
    started = f"2026-12-25T{minutes // 60:02}:{minutes % 60:02}:{seconds:02}Z"
    return judge(group_of(), nodes, lambda node, _: [finding] * (node in failing), started=started)


def saved(folder, report):
    path = folder / f"{report.started}.json"
    path.write_text(report.to_json())
    return path


def command(*words):
    with (
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()) as err,
    ):
        return Ran(run_command(list(map(str, words))), out.getvalue(), err.getvalue())


class Operator:
    """Quarantines and releases a fleet's nodes through one scheduler."""

    def __init__(self, folder, nodes, *flags):
        self._folder, self._nodes, self._flags = folder, nodes, flags

    def report(self, *failing, finding=BROKEN):
        return saved(self._folder, report_of(self._nodes, failing, finding))

    def quarantine(self, *words):
        return command("quarantine", *words, *self._flags)

    def release(self, *words):
        return command("release", *words, *self._flags)

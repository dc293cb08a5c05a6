"""Submits an audit as a job, follows it, and brings back its report."""

from __future__ import annotations

import contextlib
import shlex
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from fleetcheck.checks.lib.programs import last_lines
from fleetcheck.coordinator.audit.run import Target, blank_report, failed
from fleetcheck.coordinator.commands.submit.log_format import from_log
from fleetcheck.coordinator.commands.submit.order import write_order
from fleetcheck.coordinator.errors import UnreachableError, UsageError
from fleetcheck.coordinator.fleet.cluster.job_client import JobClient, JobState
from fleetcheck.coordinator.plan import Plan
from fleetcheck.coordinator.report.codes import Code
from fleetcheck.coordinator.report.loading import parse_report
from fleetcheck.coordinator.report.model import Report

_POLL_SECONDS = 0.5
# A blip in the network should not cost a long audit its report.
_OUTAGE_SECONDS = 30.0
_STOP_SECONDS = 20.0
_PROGRESS = "... "


def audit_as_job(
    plan: Plan, url: str, python: str, say: Callable[[str], None], stop: threading.Event
) -> Report:
    """Like `audit`, it gives a report whatever happens, unless the job refuses the plan."""
    began = time.monotonic()
    report = blank_report(plan, Target())
    try:
        client = JobClient(url)
        with tempfile.TemporaryDirectory(prefix="fleetcheck-job-") as folder:
            write_order(plan, Path(folder))
            command = (
                f"{shlex.quote(python)} -X utf8 -m fleetcheck.coordinator.commands.submit.entry"
            )
            job = client.submit(command, Path(folder))
        say(f"{_PROGRESS}submitted job {job}")
        state, log = _follow(client, job, say, stop)
        report = replace(_outcome(state, log, report), via=f"Ray job {job}")
    except UnreachableError as error:
        hint = "check the dashboard's address, and the token (RAY_AUTH_TOKEN)"
        cause = Code.RUN_UNREACHABLE.finding(str(error), hint=hint)
        report = failed(report, cause)
    return replace(
        report,
        seconds=report.seconds or round(time.monotonic() - began, 3),
        command=("fleetcheck", "submit", *plan.spec.arguments, "--address", url),
    )


def _follow(
    client: JobClient, job: str, say: Callable[[str], None], stop: threading.Event
) -> tuple[JobState, str]:
    shown, answered = 0, time.monotonic()
    stopped: float | None = None
    while True:
        if stop.is_set() and stopped is None:
            stopped = time.monotonic()
            with contextlib.suppress(UnreachableError):
                client.stop(job)
        try:
            state = client.state(job)
            log = "" if state.status == "PENDING" else client.log(job)
        except UnreachableError:
            if stopped or time.monotonic() - answered > _OUTAGE_SECONDS:
                raise
        else:
            answered = time.monotonic()
            progress = [line for line in log.split("\n")[:-1] if line.startswith(_PROGRESS)]
            for line in progress[shown:]:
                say(line)
            shown = len(progress)
            if state.ended or (stopped and answered - stopped > _STOP_SECONDS):
                return replace(state, status="STOPPED") if stopped else state, log
        time.sleep(_POLL_SECONDS)


def _outcome(state: JobState, log: str, blank: Report) -> Report:
    if refusal := from_log("refusal", log):
        raise UsageError(refusal.decode())
    saved = from_log("report", log)
    report = parse_report(saved, "the job's log") if saved else blank
    if state.status == "STOPPED":
        return failed(report, Code.JOB_STOPPED.finding("it was stopped"))
    if saved and state.exit_code == report.exit_code:
        return report
    said = state.message if saved else last_lines(log.encode()) or state.message
    cause = Code.JOB_NO_REPORT.finding(
        f"the job ended with code {state.exit_code} and no report to match\n{said}",
        hint="--python must name the interpreter that runs Ray on the head",
    )
    return failed(report, cause)

"""Submits an audit as a job, follows it, and brings back its report."""

from __future__ import annotations

import contextlib
import os
import shlex
import tempfile
import threading
import time
from dataclasses import replace
from pathlib import Path

from fleetcheck.checks.lib.programs import last_lines
from fleetcheck.coordinator.audit.run import Target, blank_report, failed
from fleetcheck.coordinator.commands.signals import STOP_SIGNALS, stop_on
from fleetcheck.coordinator.commands.submit.job_folder import write_job_folder
from fleetcheck.coordinator.commands.submit.job_log import from_log, log_records
from fleetcheck.coordinator.errors import UnreachableError, UsageError
from fleetcheck.coordinator.fleet.cluster.job_client import JobClient, JobState
from fleetcheck.coordinator.log import is_verbose, log
from fleetcheck.coordinator.outputs.delivery import Delivery
from fleetcheck.coordinator.plan import Plan
from fleetcheck.coordinator.report.codes import Code
from fleetcheck.coordinator.report.loading import parse_report
from fleetcheck.coordinator.report.model import Report

_POLL_SECONDS = 0.5
# Keep trying for this long, so that a short network outage does not lose the report.
_OUTAGE_SECONDS = 30.0
_STOP_SECONDS = 20.0


def submit_audit(plan: Plan, address: str | None, python: str, delivery: Delivery) -> int:
    """Returns the exit code."""
    url = _dashboard_url(address)
    with stop_on(*STOP_SIGNALS) as stop:
        return delivery.deliver(_audit_as_job(plan, url, python, stop))


def _dashboard_url(given: str | None) -> str:
    inherited = os.environ.get("RAY_API_SERVER_ADDRESS") or os.environ.get("RAY_ADDRESS", "")
    url = inherited if given is None else given
    if not url.startswith(("http://", "https://")):
        found = f", not {url}" if url else ""
        raise UsageError(f"--address takes the dashboard's URL, such as http://HEAD:8265{found}")
    return url.rstrip("/")


def _audit_as_job(plan: Plan, url: str, python: str, stop: threading.Event) -> Report:
    """Like `audit`, it always returns a report, unless the job raises UsageError."""
    began = time.monotonic()
    own_flags = ["--address", url, *(["--python", python] if python != "python" else [])]
    report = blank = blank_report(plan, Target(), "submit", own_flags)
    try:
        log.debug("connecting to the Jobs API at %s", url)
        client = JobClient(url)
        with tempfile.TemporaryDirectory(prefix="fleetcheck-job-") as folder:
            write_job_folder(plan, Path(folder))
            flags = ["--verbose"] if is_verbose() else []
            command = shlex.join([python, "-X", "utf8", "-m", f"{__package__}.entry", *flags])
            job = client.submit(command, Path(folder))
        log.info("submitted job %s", job)
        state, output = _follow(client, job, stop)
        report = replace(_outcome(state, output, report), via=f"Ray job {job}")
    except UnreachableError as error:
        hint = "check the dashboard's address, and the token (RAY_AUTH_TOKEN)"
        cause = Code.RUN_UNREACHABLE.finding(str(error), hint=hint)
        report = failed(report, cause)
    return replace(
        report,
        seconds=report.seconds or round(time.monotonic() - began, 3),
        command=blank.command,
        folder=blank.folder,
        variables=blank.variables,
    )


def _follow(client: JobClient, job: str, stop: threading.Event) -> tuple[JobState, str]:
    shown, answered = 0, time.monotonic()
    stopped: float | None = None
    while True:
        if stop.is_set() and stopped is None:
            stopped = time.monotonic()
            with contextlib.suppress(UnreachableError):
                client.stop(job)
        try:
            state = client.state(job)
            output = "" if state.status == "PENDING" else client.log(job)
        except UnreachableError:
            if stopped or time.monotonic() - answered > _OUTAGE_SECONDS:
                raise
        else:
            answered = time.monotonic()
            records = log_records(output)
            for level, message in records[shown:]:
                log.log(level, "job: %s", message)
            shown = len(records)
            if state.ended or (stopped and answered - stopped > _STOP_SECONDS):
                return replace(state, status="STOPPED") if stopped else state, output
        time.sleep(_POLL_SECONDS)


def _outcome(state: JobState, output: str, blank: Report) -> Report:
    if message := from_log("usage-error", output):
        raise UsageError(message.decode())
    saved = from_log("report", output)
    report = parse_report(saved, "the job's log") if saved else blank
    if state.status == "STOPPED":
        return failed(report, Code.JOB_STOPPED.finding("it was stopped"))
    if saved and state.exit_code == report.exit_code:
        return report
    detail = state.message if saved else last_lines(output.encode()) or state.message
    cause = Code.JOB_NO_REPORT.finding(
        f"the job ended with code {state.exit_code} and no matching report\n{detail}",
        hint="--python must name the interpreter that runs Ray on the head",
    )
    return failed(report, cause)

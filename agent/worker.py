"""Runs one check inside its own process, and writes what it observes to the agent."""

from __future__ import annotations

import faulthandler
import os
import pickle
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from fleetcheck.agent import wire
from fleetcheck.checks.base import Host, run_check
from fleetcheck.checks.lib import vendored
from fleetcheck.checks.observations import Finding, Observation, Step

_TRACEBACK_FRAMES = 4


def work(job_file: str, descriptor: int) -> NoReturn:
    os.set_inheritable(descriptor, False)
    faulthandler.enable()
    job = pickle.loads(Path(job_file).read_bytes())
    limiter = wire.ObservationLimiter()
    with open(descriptor, "wb") as agent:

        def send(line: bytes) -> None:
            agent.write(line + b"\n")
            agent.flush()

        for observed in _observations(job):
            if limiter.accepts(observed):
                send(wire.encode(observed))
        for observed in limiter.overflow():
            send(wire.encode(observed))
        send(wire.DONE)
    # Some GPU runtimes hang in their exit handlers.
    os._exit(0)


def _observations(job: dict[str, Any]) -> Iterator[Observation]:
    step = "start"
    try:
        vendored.set_locations(job["libraries"])
        sys.path[:0] = {os.path.dirname(location) for location in job["user_modules"].values()}
        host = Host(**{**job["host"], "scratch": Path(job["host"]["scratch"])})
        for observed in run_check(pickle.loads(job["check"]), host):
            if not isinstance(observed, Observation):
                raise TypeError(f"a check must yield observations, not {type(observed).__name__}")
            step = observed.text if isinstance(observed, Step) else step
            yield observed
    except ModuleNotFoundError as error:
        library = (error.name or "").partition(".")[0]
        yield Finding(
            "check.missing_library",
            severity="error",
            subject=library,
            message=f"{sys.executable} cannot run this check: {error}",
            hint="install it there, or set `python:` to the interpreter that serves the model",
        )
    except Exception as error:
        frames = traceback.format_exception(error, limit=-_TRACEBACK_FRAMES, chain=False)
        yield Finding(
            "check.exception",
            severity="error",
            message=f"raised {type(error).__name__} at: {step}\n{''.join(frames).rstrip()}",
            hint="the check could not finish; the last line above says why",
        )

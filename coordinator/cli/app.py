"""The commands, and the exit code for anything that escapes them."""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
from importlib import import_module
from typing import Annotated

import typer

from fleetcheck import __version__
from fleetcheck.checks.lib.text import printable
from fleetcheck.coordinator.errors import UnreachableError, UsageError
from fleetcheck.coordinator.log import log
from fleetcheck.coordinator.report.model import EXIT_CODES

BAD_INPUT = 2
_INTERRUPTED_IN_TYPER = 130
# Each is the function of its name in the module of its name.
COMMANDS = ("run", "validate", "checks", "init", "report", "diff", "serve", "submit", "ops")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"fleetcheck {__version__}")
        raise typer.Exit


def _top(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Will this model serve correctly on these nodes? If not: which node, what, and what to do."""


def _build(arguments: list[str]) -> typer.Typer:
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback()(_top)
    # Importing only the command that was asked for keeps the start quick.
    for name in [word for word in arguments[:1] if word in COMMANDS] or COMMANDS:
        app.command(name)(getattr(import_module(f"fleetcheck.coordinator.cli.{name}"), name))
    return app


def _complain(error: Exception) -> None:
    for line in str(error).split("\n"):
        log(f"error: {printable(line)}")


def _exit_code() -> int:
    try:
        _build(sys.argv[1:])(prog_name="fleetcheck")
    except SystemExit as ending:
        code = int(ending.code or 0)
        return EXIT_CODES["error"] if code == _INTERRUPTED_IN_TYPER else code
    except UsageError as error:
        _complain(error)
        return BAD_INPUT
    except (UnreachableError, OSError) as error:
        _complain(error)
    except Exception:
        # Python's own exit code would be 1, which here means that the fleet failed.
        log(traceback.format_exc())
    return EXIT_CODES["error"]


def main() -> None:
    code = _exit_code()
    # Left to the interpreter, flushing into a closed pipe would turn the code into 120.
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(code)

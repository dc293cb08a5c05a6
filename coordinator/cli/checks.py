"""`fleetcheck checks`."""

from __future__ import annotations

from typing import Annotated

from typer import Argument

from fleetcheck.coordinator.commands.checks import describe_kind, list_kinds

Kind = Annotated[str | None, Argument(metavar="KIND", help="The kind to describe.")]


def checks(kind: Kind = None) -> None:
    """List the kinds of check, or one kind's options, facts, measurements and finding codes."""
    if kind:
        describe_kind(kind)
    else:
        list_kinds()

"""Reads a command line as fleetcheck would, without running it."""

from importlib import import_module

import typer


def parsed(arguments):
    """The options of `fleetcheck ARGUMENTS` by name. Raises on one that it does not have."""
    name, *rest = arguments
    app = typer.Typer()
    app.command()(getattr(import_module(f"fleetcheck.coordinator.cli.{name}"), name))
    return typer.main.get_command(app).make_context(name, rest).params

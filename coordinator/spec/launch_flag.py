"""Reads the command of `--launch` where it is typed."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace

from fleetcheck.checks.serving.launch.command import read_command
from fleetcheck.checks.serving.launch.invocation import find_invocation
from fleetcheck.coordinator.errors import UsageError
from fleetcheck.coordinator.log import log


@dataclass(frozen=True)
class LaunchFlag:
    # Neither holds a secret. The second also says where its relative paths start.
    as_typed: str
    anchored: str
    # None if only the nodes can tell, from a config file or a variable of theirs.
    model: str | None
    spans_nodes: bool


def read_launch_flag(text: str, model: str | None) -> LaunchFlag:
    """`model` is the value of `--model`, which wins over the command's."""
    try:
        invocation = find_invocation(text)
    except ValueError as error:
        raise UsageError(f"--launch: {error}") from None
    command = read_command(invocation)
    if not (command.model or command.problems):
        raise UsageError("--launch: the command names no model")
    if not (model or command.model):
        log.warning("the model of --launch cannot be told here; add --model to check its files too")
    words = (os.path.expanduser(word.rpartition("=")[2]) for word in command.arguments)
    is_relative = any(os.path.lexists(word) and not os.path.isabs(word) for word in words)
    anchored = replace(invocation, folder=str(command.path("."))) if is_relative else invocation
    on_ray = command.get("--distributed-executor-backend") == "ray"
    return LaunchFlag(
        as_typed=str(invocation),
        anchored=str(anchored),
        model=model or command.model or None,
        spans_nodes=on_ray or command.size("--nnodes") > 1,
    )

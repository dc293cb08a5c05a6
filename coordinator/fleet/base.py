"""What the coordinator needs from a set of nodes, and the one-machine fleet behind `--local`."""

from __future__ import annotations

import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from fleetcheck.agent.protocol import Event, Settings, Task
from fleetcheck.agent.runner import Agent
from fleetcheck.agent.workspace import Workspace

POLL_SECONDS = 0.2
EMBEDDED_VIA = "embedded Ray"


@dataclass(frozen=True, kw_only=True)
class Node:
    name: str
    hostname: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    head: bool = False
    alive: bool = True
    # Dead because it was taken out on purpose.
    drained: bool = False


@dataclass(frozen=True)
class Lost:
    """Nothing more will come from this node."""

    reason: str


News = list[tuple[str, Event | Lost]]


class Fleet(Protocol):
    # How the nodes were reached, for the verdict line.
    via: str
    nodes: Sequence[Node]

    def submit(self, node: str, tasks: Sequence[Task]) -> None:
        """Hand tasks to a node's agent, which is started on first use."""

    def poll(self) -> News:
        """What has happened since the last call, by node name. Waits at most POLL_SECONDS."""

    def close(self) -> None:
        """End every agent and all that it started."""


class LocalFleet:
    """This machine, without Ray."""

    def __init__(self, settings: Settings) -> None:
        name = socket.gethostname()
        self.via = "this machine, no Ray"
        self.nodes: Sequence[Node] = [Node(name=name, hostname=name, head=True)]
        self._agent = Agent(replace(settings, node=name), Workspace())

    def submit(self, node: str, tasks: Sequence[Task]) -> None:
        self._agent.submit(tasks)

    def poll(self) -> News:
        return [(self.nodes[0].name, event) for event in self._agent.drain(POLL_SECONDS)]

    def close(self) -> None:
        self._agent.close()

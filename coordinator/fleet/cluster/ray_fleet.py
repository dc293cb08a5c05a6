"""One agent on each node of the Ray cluster that this process is connected to."""

from __future__ import annotations

import contextlib
import pickle
import secrets
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from fleetcheck.agent import actor
from fleetcheck.agent.protocol import Settings, Task
from fleetcheck.coordinator.fleet.base import POLL_SECONDS, Lost, News, Node
from fleetcheck.coordinator.fleet.cluster.address import ask
from fleetcheck.coordinator.fleet.cluster.nodes import Row, describe, name_nodes

# Ray takes a minute to notice a frozen node, and never notices a frozen actor.
SILENCE_SECONDS = 11.0
# Starting can be slow on a healthy node, so while its raylet answers it gets this long.
START_SECONDS = 120.0
_CLOSE_SECONDS = 5.0


@dataclass
class _Link:
    """The coordinator's end of one agent."""

    row: Row
    handle: Any
    reservation: str
    created: float = field(default_factory=time.monotonic)
    heard: float = field(default_factory=time.monotonic)
    started: bool = False
    asking: bool = False
    reserves: bool = False


class RayFleet:
    def __init__(self, code: bytes, settings: Settings, via: str) -> None:
        """`code` and `settings` are what `shipping.pack` returns."""
        self.via = via
        self._rows = name_nodes(ray.nodes())
        self.nodes: Sequence[Node] = [describe(name, row) for name, row in self._rows.items()]
        self._settings = settings
        self._code = ray.put(code)
        ray.cloudpickle.register_pickle_by_value(actor)
        self._actor_class = ray.remote(actor.AgentActor)
        # A Ray Client has no route to the raylets.
        self._reaches_raylets = not ray.util.client.ray.is_connected()
        self._links: dict[str, _Link] = {}
        self._lost: dict[str, _Link] = {}
        self._calls: dict[Any, str] = {}

    def submit(self, node: str, tasks: Sequence[Task]) -> None:
        if node in self._lost:
            return
        link = self._links.get(node) or self._start_agent(node)
        link.reserves |= any(task.uses_gpu for task in tasks)
        self._calls[link.handle.submit.remote(pickle.dumps(tasks))] = node

    def poll(self) -> News:
        news: News = []
        if not self._calls:
            time.sleep(POLL_SECONDS)
            return news
        # Taken first: time that this process spends stalled is not the nodes' silence.
        now = time.monotonic()
        calls = list(self._calls)
        ray.wait(calls, timeout=POLL_SECONDS)
        for call in ray.wait(calls, num_returns=len(calls), timeout=0)[0]:
            if node := self._calls.pop(call, None):
                news += self._take_reply(node, call)
        for node, link in list(self._links.items()):
            if reason := self._silence(link, now):
                news += self._lose(node, reason)
        return news

    def close(self) -> None:
        # An agent that never started has nothing to clean up, and would not answer.
        closing = [link.handle.close.remote() for link in self._links.values() if link.started]
        if closing:
            ray.wait(closing, num_returns=len(closing), timeout=_CLOSE_SECONDS)
        for link in (*self._links.values(), *self._lost.values()):
            ray.kill(link.handle)
            if link.reserves:
                # A lost agent cannot release its GPUs, and the caller's job may live on for days.
                with contextlib.suppress(ValueError):
                    ray.util.remove_placement_group(ray.util.get_placement_group(link.reservation))

    def _start_agent(self, node: str) -> _Link:
        row = self._rows[node]
        settings = replace(self._settings, node=node, address=row["NodeManagerAddress"])
        reservation = f"fleetcheck-{secrets.token_hex(8)}"
        handle = self._actor_class.options(
            num_cpus=0,
            num_gpus=0,
            # A poll that waits must not hold up a submit or a close.
            max_concurrency=3,
            scheduling_strategy=NodeAffinitySchedulingStrategy(row["NodeID"], soft=False),
        ).remote(self._code, pickle.dumps(settings), reservation, row["Resources"].get("GPU", 0))
        self._links[node] = link = _Link(row, handle, reservation)
        self._calls[handle.poll.remote()] = node
        return link

    def _take_reply(self, node: str, call: Any) -> News:
        try:
            reply = ray.get(call)
        except ray.exceptions.RayError as error:
            lines = str(error).strip().splitlines()
            # Ray puts a failed start's cause last, and a death's first.
            cause = lines[-1] if "Traceback" in str(error) or "__init__" in str(error) else lines[0]
            return self._lose(node, f"its agent is gone: {cause[:300]}")
        link = self._links[node]
        link.started, link.heard = True, time.monotonic()
        if reply is None:
            return []
        self._calls[link.handle.poll.remote()] = node
        return [(node, event) for event in pickle.loads(reply)]

    def _silence(self, link: _Link, now: float) -> str | None:
        if not link.started:
            if now - link.created > START_SECONDS:
                return f"its agent did not start within {START_SECONDS:.0f} s"
            if not self._reaches_raylets:
                return None
            if now - link.heard > SILENCE_SECONDS / 4 and not link.asking:
                link.asking = True
                threading.Thread(target=_ask_raylet, args=(link,), daemon=True).start()
        if now - link.heard > SILENCE_SECONDS:
            return f"silent for {SILENCE_SECONDS:.0f} s: frozen, cut off or powered down"
        return None

    def _lose(self, node: str, reason: str) -> News:
        self._lost[node] = link = self._links.pop(node)
        self._calls = {call: name for call, name in self._calls.items() if name != node}
        ray.kill(link.handle)
        return [(node, Lost(reason))]


def _ask_raylet(link: _Link) -> None:
    try:
        ask(link.row["NodeManagerAddress"], link.row["NodeManagerPort"], SILENCE_SECONDS)
        link.heard = time.monotonic()
    except OSError:
        time.sleep(1)
    link.asking = False

"""Keeps a monitor's agent on its node between rounds, without making the node look busy.

Ray's autoscaler never removes a node that has an actor, and every task resets the node's idle
timer. So one task starts the agent in a thread, and returns. Ray then counts that worker as idle.
An idle worker takes no calls, so the agent fetches them from the relay, an actor on the head.

Like actor.py, this module is sent by value.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import os
import threading
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import ray

from fleetcheck.agent.actor import AgentActor

# Well within the agent's lease, which each answer from the relay renews.
_FETCH_SECONDS = 10.0

# Its number, a method of AgentActor, and the arguments.
Call = tuple[int, str, tuple[Any, ...]]


@dataclass
class _Mailbox:
    calls: list[Call] = field(default_factory=list)
    replies: dict[int, asyncio.Future[Any]] = field(default_factory=dict)
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    dismissed: bool = False


class Relay:
    """Passes the coordinator's calls to the resident agents, and their replies back."""

    def __init__(self) -> None:
        self._mailboxes: defaultdict[str, _Mailbox] = defaultdict(_Mailbox)
        self._numbers = itertools.count()

    async def call(self, agent: str, method: str, *arguments: Any) -> Any:
        mailbox, number = self._mailboxes[agent], next(self._numbers)
        if mailbox.dismissed:
            return None
        mailbox.replies[number] = reply = asyncio.get_running_loop().create_future()
        mailbox.calls.append((number, method, arguments))
        mailbox.changed.set()
        return await reply

    async def fetch(self, agent: str, seconds: float) -> list[Call] | None:
        """None tells the agent to end."""
        mailbox = self._mailboxes[agent]
        if not mailbox.dismissed:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(mailbox.changed.wait(), seconds)
        mailbox.changed.clear()
        calls, mailbox.calls = mailbox.calls, []
        return None if mailbox.dismissed else calls

    async def reply(self, agent: str, number: int, value: Any, error: str | None) -> None:
        if reply := self._mailboxes[agent].replies.pop(number, None):
            if error is None:
                reply.set_result(value)
            else:
                reply.set_exception(RuntimeError(error))

    async def dismiss(self, agent: str) -> None:
        mailbox = self._mailboxes[agent]
        mailbox.dismissed = True
        mailbox.changed.set()
        while mailbox.replies:
            mailbox.replies.popitem()[1].set_result(None)


def start_agent(relay: Any, name: str, *arguments: Any) -> None:
    """The Ray task. `arguments` are AgentActor's."""
    agent = AgentActor(*arguments)
    # Ray ends an idle worker unless it owns an object, so the thread holds on to this one.
    first = relay.fetch.remote(name, 0)
    threading.Thread(target=_serve, args=(relay, name, agent, first), daemon=True).start()


def _serve(relay: Any, name: str, agent: AgentActor, first: Any) -> None:
    def answer(number: int, method: str, arguments: tuple[Any, ...]) -> None:
        try:
            relay.reply.remote(name, number, getattr(agent, method)(*arguments), None)
        except Exception as error:
            relay.reply.remote(name, number, None, f"{type(error).__name__}: {error}")

    try:
        fetched = first
        while (calls := ray.get(fetched)) is not None:
            agent.renew_lease()
            for call in calls:
                threading.Thread(target=answer, args=call, daemon=True).start()
            fetched = relay.fetch.remote(name, _FETCH_SECONDS)
    finally:
        # Also when the relay has died, as it does with its monitor.
        agent.close()
        os._exit(0)

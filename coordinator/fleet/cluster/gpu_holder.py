"""A Ray driver that holds GPUs: `python -m ...gpu_holder ADDRESS DESCRIPTOR`.

It is a process of its own for the reasons in driver.py. It answers requests until its pipe closes.

A record in the cluster's key-value store says that a node is held, and the placement groups follow
from it. Each GPU has a group of its own: one group for the whole node would leave every GPU free
for as long as one was in use.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections import defaultdict
from multiprocessing.connection import Connection

import ray
from ray.experimental import internal_kv

from fleetcheck.agent.actor import HOLD_PREFIX
from fleetcheck.checks.lib.text import describe_error
from fleetcheck.coordinator.fleet.cluster.driver import exit_when_orphaned, join_ray
from fleetcheck.coordinator.fleet.cluster.nodes import name_nodes

_STORE = {"namespace": b"fleetcheck-quarantine"}
# The record of a node whose groups are being removed.
_FREED = "freed"


def _records() -> dict[str, str]:
    keys = internal_kv._internal_kv_list(b"", **_STORE)
    values = {key: internal_kv._internal_kv_get(key, **_STORE) for key in keys}
    return {key.decode(): value.decode() for key, value in values.items() if value}


def _possible_groups() -> dict[str, set[str]]:
    """The names of the groups that would hold each live node that has GPUs."""
    return {
        node: {f"{HOLD_PREFIX}{row['NodeID']} {number} {node}" for number in range(gpus)}
        for node, row in name_nodes(ray.nodes()).items()
        if row["Alive"] and (gpus := int(row["Resources"].get("GPU", 0)))
    }


def _parts(group: str) -> list[str]:
    """The node's id, the GPU's number and the node's name."""
    return group.removeprefix(HOLD_PREFIX).split(" ", 2)


def _present_groups() -> dict[str, set[str]]:
    groups = defaultdict(set)
    for row in ray.util.placement_group_table().values():
        if row["name"].startswith(HOLD_PREFIX) and row["state"] != "REMOVED":
            groups[_parts(row["name"])[-1]].add(row["name"])
    return groups


def survey() -> tuple[list[str], dict[str, str], list[str]]:
    """The nodes that can be held, each held node's record, and those whose groups are wrong."""
    records, possible = _records(), _possible_groups()
    # Over ray://, listing the groups runs a task. A fleet with no node out is spared that.
    present = _present_groups() if records else {}
    held = {node: record for node, record in records.items() if record != _FREED}
    wrong = [n for n in records if n not in held or possible.get(n, set()) != present[n]]
    return list(possible), held, wrong


def hold(node: str, record: str) -> None:
    internal_kv._internal_kv_put(node.encode(), record.encode(), overwrite=True, **_STORE)
    finish(node)


def free(node: str) -> None:
    hold(node, _FREED)


def finish(node: str) -> None:
    """Also moves the hold to a node that has restarted, and so has a new id."""
    freed = _records().get(node, _FREED) == _FREED
    wanted = set() if freed else _possible_groups().get(node, set())
    present = _present_groups()[node]
    for name in sorted(wanted - present):
        pinned = {"ray.io/node-id": _parts(name)[0]}
        ray.util.placement_group(
            [{"GPU": 1}], name=name, lifetime="detached", bundle_label_selector=[pinned]
        )
    for name in present - wanted:
        ray.util.remove_placement_group(ray.util.get_placement_group(name))
    if freed:
        internal_kv._internal_kv_del(node.encode(), **_STORE)


def main() -> None:
    address, descriptor = sys.argv[1], int(sys.argv[2])
    threading.Thread(target=exit_when_orphaned, args=(descriptor,), daemon=True).start()
    coordinator = Connection(descriptor)
    requests = {function.__name__: function for function in (survey, hold, free, finish)}
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            name, arguments = coordinator.recv()
            try:
                if not ray.is_initialized():
                    join_ray(address, namespace="fleetcheck")
                reply = "", requests[name](*arguments)
            except Exception as error:
                reply = describe_error(error), None
            coordinator.send(reply)
    ray.shutdown()
    os._exit(0)


if __name__ == "__main__":
    main()

"""Reads from NCCL's log which network adapters it found, and which of them it sent data through."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

# `NET/IB : Using [0]mlx5_0:1/IB [1]={[1] mlx5_1:1/IB, [2] mlx5_2:1/IB} [RO]; OOB eth0:...`
_LIST = re.compile(r"NET/(IB|Socket) : Using (.*)")
_ENTRY = re.compile(r"\[(\d+)\](=\{.*?\}|\S+)")
_PORT = re.compile(r"([\w.-]+?)(?:_dma)?:\d+/(IB|RoCE)")
# Newer releases join the ports of one card in this way, and give the whole a new number.
_JOINED = re.compile(r"NET/IB : Made virtual device \[(\d+)\] name=(\S+)")
# A plugin adds to the name: `via NET/IBext_v8/2`.
_ROUTE = re.compile(r"via NET/(IB|[^/\n]+)[^/\n]*/(\d+)")


@dataclass(frozen=True)
class Adapters:
    used: tuple[str, ...] = ()
    # Each active RDMA adapter that NCCL may use, with its link layer: `IB` or `RoCE`.
    found: dict[str, str] = field(default_factory=dict)


def parse_adapters(log: str) -> Adapters:
    names: dict[tuple[str, str], list[str]] = {}
    found: dict[str, str] = {}
    for transport, entries in _LIST.findall(log):
        for number, entry in _ENTRY.findall(entries):
            ports = dict(_PORT.findall(entry))
            names[transport, number] = list(ports) or [entry.partition(":")[0]]
            found |= ports
    for number, joined in _JOINED.findall(log):
        names["IB", number] = [name.removesuffix("_dma") for name in joined.split("+")]
    routes = _ROUTE.findall(log)
    used = {name for route in routes for name in names.get(route, ["/".join(route)])}
    return Adapters(tuple(sorted(used)), found)

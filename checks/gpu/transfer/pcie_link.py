"""Reads a GPU's PCIe link. Read it under load, because an idle card slows its link down."""

from __future__ import annotations

import re
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from fleetcheck.checks.lib.hardware.gpu import Gpu
from fleetcheck.checks.lib.hardware.nvml import open_nvml
from fleetcheck.checks.lib.hardware.pci import bridges_above, devices_below
from fleetcheck.checks.lib.hardware.sysfs import read_int, read_text

_GENERATIONS = {2.5: 1, 5.0: 2, 8.0: 3, 16.0: 4, 32.0: 5, 64.0: 6}
_LEVEL = re.compile(r"\d+: *(\d+(?:\.\d+)?) ?GT/s, x(\d{1,2})[^*\n]*(\*?)")


@dataclass(frozen=True, order=True)
class Link:
    generation: int
    width: int

    @property
    def bytes_per_second(self) -> float:
        """Approximate bandwidth each way: 250 MB/s a lane in Gen1, doubled in each generation."""
        return 125e6 * 2.0**self.generation * self.width

    def __str__(self) -> str:
        return f"Gen{self.generation} x{self.width}"


@dataclass(frozen=True)
class LinkState:
    current: Link
    # The best that both the card and its slot support. Only the card's, if the slot is unknown.
    best: Link
    replays: int | None


def read_link(gpu: Gpu) -> LinkState | None:
    """None for a GPU without a link of its own, or if the driver does not report it."""
    if gpu.vendor == "nvidia":
        return _nvidia_link(gpu)
    if gpu.integrated or gpu.folder is None:
        return None
    current, best = _amd_links(gpu.folder)
    replays = read_int(gpu.folder / "pcie_replay_count")
    return LinkState(current, best, replays) if current and best else None


def _nvidia_link(gpu: Gpu) -> LinkState | None:
    with open_nvml() as nvml:
        card = nvml.card(gpu.index)
        names = [
            f"{end}PcieLink{what}" for end in ("Curr", "Max") for what in ("Generation", "Width")
        ]
        numbers = [card.get(name) for name in names]
        if not all(numbers):
            return None
        replays = card.get("PcieReplayCounter")
    current, best = Link(*numbers[:2]), Link(*numbers[2:])
    # NVML gives the card's own lanes, whatever the slot has.
    slot = _port_link(gpu.folder.resolve().parent, "max") if gpu.folder else None
    # A hypervisor's emulated port may report fewer lanes than are in use.
    if slot and current.width <= slot.width < best.width:
        best = Link(best.generation, slot.width)
    return LinkState(current, best, replays)


def _card_edge(folder: Path) -> Path:
    """The device whose link goes to the slot. Newer cards have a PCIe switch of their own."""
    bridges = bridges_above(folder)
    if own := list(takewhile(lambda bridge: read_text(bridge / "vendor") == "0x1002", bridges)):
        return own[-1]
    # Vega's and Instinct's switches have the vendor of AMD's root ports and chipsets. But a root
    # port is the last bridge, and a chipset's switch has more than one port.
    switch = bridges[:-1][:2]
    if [read_text(port / "vendor") for port in switch] == ["0x1022"] * 2:
        upstream = switch[1]
        if len(devices_below(upstream)) == 1:
            return upstream
    return folder.resolve()


def _amd_links(folder: Path) -> tuple[Link | None, Link | None]:
    edge = _card_edge(folder)
    card, slot = _port_link(edge, "max"), _port_link(edge.parent, "max")
    if card and slot:
        best = Link(min(card.generation, slot.generation), min(card.width, slot.width))
        return _port_link(edge, "current"), best
    levels = [
        (Link(_GENERATIONS[float(speed)], int(width)), star)
        for speed, width, star in _LEVEL.findall(read_text(folder / "pp_dpm_pcie"))
        if float(speed) in _GENERATIONS
    ]
    if starred := [link for link, star in levels if star]:
        return max(starred), max(link for link, _ in levels)
    return None, None


def _port_link(port: Path, which: str) -> Link | None:
    speed = re.match(r"\d+(\.\d+)?", read_text(port / f"{which}_link_speed"))
    generation = _GENERATIONS.get(float(speed[0])) if speed else None
    width = read_int(port / f"{which}_link_width")
    return Link(generation, width) if generation and width else None

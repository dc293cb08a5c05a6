"""A PCIe link's generation and lanes, as sysfs shows them."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from fleetcheck.checks.lib.hardware.sysfs import read_int, read_text

# By gigatransfers a second.
GENERATIONS = {2.5: 1, 5.0: 2, 8.0: 3, 16.0: 4, 32.0: 5, 64.0: 6}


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


def port_link(port: Path, which: str) -> Link | None:
    """`which` is `current` or `max`."""
    speed = re.match(r"\d+(\.\d+)?", read_text(port / f"{which}_link_speed"))
    generation = GENERATIONS.get(float(speed[0])) if speed else None
    width = read_int(port / f"{which}_link_width")
    return Link(generation, width) if generation and width else None


def best_link(*ports: Path) -> Link | None:
    """The best that all of these ports support. None if one of them does not say."""
    links = [link for port in ports if (link := port_link(port, "max"))]
    if not links or len(links) < len(ports):
        return None
    return Link(min(link.generation for link in links), min(link.width for link in links))

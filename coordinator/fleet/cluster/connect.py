"""Chooses how to reach the nodes."""

from __future__ import annotations

import sys
import threading

from fleetcheck.agent.protocol import Settings
from fleetcheck.coordinator.fleet.base import Fleet
from fleetcheck.coordinator.fleet.cluster.address import choose_address
from fleetcheck.coordinator.fleet.cluster.driven_fleet import DrivenFleet
from fleetcheck.coordinator.fleet.shipping import pack


def connect(address: str | None, settings: Settings, stop: threading.Event) -> Fleet:
    """Use the caller's own Ray connection if it has one and names no other cluster."""
    ray = sys.modules.get("ray")
    if address is None and ray and ray.is_initialized():
        from fleetcheck.coordinator.fleet.cluster.ray_fleet import RayFleet

        return RayFleet(*pack(settings), "this program's Ray connection")
    return DrivenFleet(choose_address(address), settings, stop)

"""Chooses how to reach the nodes."""

from __future__ import annotations

import sys
import threading

from fleetcheck.agent.protocol import Settings
from fleetcheck.checks.lib.text import counted, some
from fleetcheck.coordinator.fleet.base import Fleet
from fleetcheck.coordinator.fleet.local import LocalFleet
from fleetcheck.coordinator.log import hide_secrets, log


def connect(address: str | None, local: bool, settings: Settings, stop: threading.Event) -> Fleet:
    hide_secrets(settings.secrets)
    fleet = LocalFleet(settings) if local else _connect_to_ray(address, settings, stop)
    names = [node.name if node.alive else f"{node.name} (dead)" for node in fleet.nodes]
    log.debug("found %s (%s): %s", counted(len(names), "node"), fleet.via, some(names, 50))
    return fleet


def _connect_to_ray(address: str | None, settings: Settings, stop: threading.Event) -> Fleet:
    """Use the caller's own Ray connection if it has one and names no other cluster."""
    from fleetcheck.coordinator.fleet.cluster.address import choose_address
    from fleetcheck.coordinator.fleet.cluster.driver_fleet import DriverFleet
    from fleetcheck.coordinator.fleet.shipping import pack

    ray = sys.modules.get("ray")
    if address is None and ray and ray.is_initialized():
        from fleetcheck.coordinator.fleet.cluster.ray_fleet import RayFleet

        return RayFleet(*pack(settings), "this program's Ray connection")
    return DriverFleet(choose_address(address), settings, stop)

"""Finds the network interface that has an address."""

from __future__ import annotations

import fcntl
import ipaddress
import socket
import struct
from contextlib import suppress
from pathlib import Path

from fleetcheck.checks.lib.hardware.sysfs import read_text

_SIOCGIFADDR = 0x8915


def interface_of(address: str) -> str | None:
    """None if no interface has this address, or if it is a secondary IPv4 address."""
    wanted = ipaddress.ip_address(address.partition("%")[0])
    if wanted.is_loopback:
        return "lo"
    if wanted.version == 6:
        rows = (line.split() for line in read_text(Path("/proc/net/if_inet6")).splitlines())
        return next((row[-1] for row in rows if row[0] == wanted.packed.hex()), None)
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                if reply[20:24] == wanted.packed:
                    return name
    return None

"""Whether a server could listen on a port."""

from __future__ import annotations

import errno
import re
import socket


def bind_error(host: str, number: int) -> OSError | None:
    """The socket never listens, so it takes no connection and keeps no server from starting."""
    # A name is not looked up. Its port is taken if any address has it.
    is_address = re.fullmatch(r"[0-9]+(\.[0-9]+){3}|[0-9a-fA-F:]*:[0-9a-fA-F:]*", host)
    address = host if is_address else "127.0.0.1" if host == "localhost" else ""
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((address, number))
    except OSError as error:
        return error
    return None


def is_taken(number: int) -> bool:
    """On loopback."""
    error = bind_error("127.0.0.1", number)
    return error is not None and error.errno == errno.EADDRINUSE

"""`python -m fleetcheck`, and the `fleetcheck` command."""

from __future__ import annotations

import io
import os
import sys
import traceback


def main() -> None:
    # Python sets a stream to None if it was closed.
    sys.stdout = sys.stdout or open(os.devnull, "w")  # noqa: SIM115
    sys.stderr = sys.stderr or open(os.devnull, "w")  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        from fleetcheck.coordinator.cli.app import main as run_cli
    except (ImportError, KeyboardInterrupt):
        # Exit 1 would say that the fleet failed.
        traceback.print_exc(limit=0)
        sys.exit(3)
    run_cli()


if __name__ == "__main__":
    main()

"""`python -m fleetcheck`, and the `fleetcheck` command."""

from __future__ import annotations

import io
import os
import sys
import traceback


def main() -> None:
    # Under an ASCII locale Python cannot open or print a name with an accent in it.
    if sys.getfilesystemencoding() != "utf-8" and not sys.flags.utf8_mode:
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        from fleetcheck.coordinator.cli.app import main as run_command
    except (ImportError, KeyboardInterrupt):
        # Exit 1 would say that the fleet failed.
        traceback.print_exc(limit=0)
        sys.exit(3)
    run_command()


if __name__ == "__main__":
    main()

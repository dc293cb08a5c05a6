"""Small pure-Python libraries that travel with the code, so that a node needs none of them."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

LIBRARIES = ("packaging", "pynvml")

_locations: dict[str, str] = {}


def use_copies(locations: Mapping[str, str]) -> None:
    """Say where this process finds its copy of each library."""
    _locations.update(locations)


def carried(module: str) -> Any:
    """Import `packaging.version`, say, from the copy that came with the code.

    It loads under a private name, so it never hides or stands in for the interpreter's own.
    """
    library = module.partition(".")[0]
    if library not in _locations:
        return import_module(module)
    if f"_fleetcheck_{library}" not in sys.modules:
        import_from(Path(_locations[library]), f"_fleetcheck_{library}")
    return import_module(f"_fleetcheck_{module}")


def import_from(location: Path, name: str) -> None:
    """Import a package folder or a module file as `name`, leaving `sys.path` alone."""
    file = location / "__init__.py" if location.is_dir() else location
    spec = spec_from_file_location(name, file)
    assert spec
    assert spec.loader
    sys.modules[name] = module = module_from_spec(spec)
    spec.loader.exec_module(module)

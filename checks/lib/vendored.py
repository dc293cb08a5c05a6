"""Small pure-Python libraries that are shipped with our code, so a node need not install them."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

LIBRARIES = ("gguf", "packaging", "pynvml", "yaml")

_locations: dict[str, str] = {}


def set_locations(locations: Mapping[str, str]) -> None:
    """Set the path of each library's vendored copy, for this process."""
    _locations.update(locations)


def import_vendored(module: str) -> Any:
    """Import a module such as `packaging.version` from the vendored copy, if there is one.

    The copy gets another module name, so `import packaging` still finds the installed one.
    """
    library = module.partition(".")[0]
    if library not in _locations:
        return import_module(module)
    if f"_fleetcheck_{library}" not in sys.modules:
        import_from(Path(_locations[library]), f"_fleetcheck_{library}")
    return import_module(f"_fleetcheck_{module}")


def import_vendored_file(library: str, module: str) -> Any:
    """Import one self-contained module of a library, without what the package itself imports."""
    name = f"_fleetcheck_{library}_{module}"
    if library in _locations:
        import_from(Path(_locations[library], f"{module}.py"), name)
    elif (installed := find_spec(library)) and installed.origin:
        import_from(Path(installed.origin).with_name(f"{module}.py"), name)
    else:
        raise ModuleNotFoundError(f"No module named {library!r}", name=library)
    return sys.modules[name]


def import_from(location: Path, name: str) -> None:
    """Import a package folder or a module file as `name`, leaving `sys.path` alone."""
    file = location / "__init__.py" if location.is_dir() else location
    spec = spec_from_file_location(name, file)
    assert spec
    assert spec.loader
    sys.modules[name] = module = module_from_spec(spec)
    spec.loader.exec_module(module)

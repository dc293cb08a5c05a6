"""Repeats a check's last observations while nothing that they depend on has changed.

This runs in the check's own process, so that a hung mount hits the check's timeout.
"""

from __future__ import annotations

import contextlib
import hashlib
import marshal
import os
import re
import site
import stat
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

# With more files than this, the check just runs.
_MAX_FILES = 10_000
# Some file systems keep whole seconds, so a file this new could change again under the same time.
_SETTLE_SECONDS = 2.0
_PACKAGE_RECORDS = (".dist-info", ".egg-info", ".egg-link", ".pth")
_OUR_MODULES = ("fleetcheck.", "_fleetcheck_", "__main__", "__mp_main__")


class _Stamp(NamedTuple):
    path: str
    # Unlike mtime, no program can set this back.
    changed: float = 0.0
    details: tuple[int | None, ...] = ()
    is_folder: bool = False


def _stamp(path: str) -> _Stamp:
    """Follows links, since a hub cache's files are links."""
    try:
        found = os.stat(path)
    except OSError as error:
        return _Stamp(path, details=(error.errno,))
    details = (found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)
    return _Stamp(path, found.st_ctime, details, stat.S_ISDIR(found.st_mode))


def _trees(roots: Iterable[Path]) -> Iterator[_Stamp]:
    paths, entered = [str(root) for root in roots], set()
    for path in paths:
        yield (stamp := _stamp(path))
        if stamp.is_folder and stamp.details not in entered:
            entered.add(stamp.details)
            paths += (os.path.join(path, name) for name in sorted(os.listdir(path)))
        if len(paths) > _MAX_FILES:
            raise OverflowError


def installed_packages() -> Iterator[_Stamp]:
    """What can be imported. A folder on the import path may also hold logs, which do not count."""
    yield _stamp(sys.executable)
    yield _stamp("/etc/ld.so.cache")
    yield _stamp(os.path.join(sys.prefix, "pyvenv.cfg"))
    for folder in (*sys.path, site.getusersitepackages()):
        with contextlib.suppress(OSError):
            for name in sorted(os.listdir(folder or ".")):
                if name.endswith(_PACKAGE_RECORDS):
                    yield _stamp(os.path.join(folder, name))
                elif name.endswith((".py", ".so")) or (name.isidentifier() and name[:2] != "__"):
                    yield _Stamp(os.path.join(folder, name))


def _loaded_files() -> list[str]:
    """These show a package that was edited in place, and an upgraded system library."""
    files = [
        # Not getattr, which makes a lazy module import itself.
        object.__getattribute__(module, "__dict__").get("__file__")
        for name, module in list(sys.modules.items())
        # Not isinstance, which believes cffi's libraries that they are modules.
        if issubclass(type(module), ModuleType)
        # Ours are a private copy, which lasts as long as the saved result.
        and not f"{name}.".startswith(_OUR_MODULES)
    ]
    mapped = os.fsdecode(Path("/proc/self/maps").read_bytes())
    libraries = re.findall(r" (/.*\.so[.\d]*)$", mapped, re.MULTILINE)
    return sorted({file for file in (*files, *libraries) if isinstance(file, str)})


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()


class SavedResult:
    """Make it before the check runs, so that a change during the run counts as a change."""

    def __init__(
        self, file: Path, max_age: float, inputs: Iterable[Path | str], options: bytes
    ) -> None:
        self._file, self._max_age = file, max_age
        self._began, self._began_on_clock = time.monotonic(), time.time()
        inputs = list(inputs)
        self._stamps = [
            *_trees(path for path in inputs if isinstance(path, Path)),
            *installed_packages(),
        ]
        self._key = _digest((options, sorted(os.environ.items()), inputs, self._stamps))

    def take(self) -> tuple[float, list[bytes]] | None:
        """The age and lines of the saved result. One that no longer holds is removed."""
        with contextlib.suppress(OSError, EOFError, ValueError):
            key, began, loaded, loaded_key, lines = marshal.loads(self._file.read_bytes())
            age = self._began - began
            unchanged = key == self._key and loaded_key == _digest(list(map(_stamp, loaded)))
            if unchanged and age < self._max_age:
                return age, lines
            self._file.unlink()
        return None

    def save(self, lines: list[bytes]) -> None:
        with contextlib.suppress(OSError):
            loaded = _loaded_files()
            stamps = list(map(_stamp, loaded))
            newest = max(stamp.changed for stamp in (*self._stamps, *stamps))
            if newest < self._began_on_clock - _SETTLE_SECONDS:
                saved = (self._key, self._began, loaded, _digest(stamps), lines)
                self._file.write_bytes(marshal.dumps(saved))

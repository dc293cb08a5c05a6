"""What to build: a folder, an archive, a git URL or a requirement, as arguments to `pip wheel`."""

from __future__ import annotations

import os
import re
import shutil
from pathlib import Path

from fleetcheck.checks.lib.vendored import import_vendored

_SCP_FORM = re.compile(r"([\w.-]+@[\w.-]+):(?!//)/?(.+)")
_URL = re.compile(r"[a-z][a-z0-9+]*://")
_ARCHIVE = re.compile(r"\.(whl|zip|tgz|tar|tar\.(gz|bz2|xz))([?#].*)?$")
_CREDENTIALS = re.compile(r"(?<=://)[^/\s]+@")
_BUILD_OUTPUT = ("lib.*", "temp.*", "bdist.*", "CMakeCache.txt", "*/CMakeCache.txt")


def without_credentials(text: str) -> str:
    return _CREDENTIALS.sub("****@", text)


def local_path(source: str) -> Path | None:
    """The file or folder that `source` names. A bare word is a requirement, as it is to pip."""
    if "://" in source or _SCP_FORM.fullmatch(source):
        return None
    if "/" in source or source.startswith((".", "~")) or _ARCHIVE.search(source):
        return Path(os.path.expanduser(source)).absolute()
    return None


def remote_arguments(source: str) -> list[str]:
    """pip's arguments for a URL or a requirement. Raises ValueError if `source` is neither."""
    if scp := _SCP_FORM.fullmatch(source):
        return [f"git+ssh://{scp[1]}/{scp[2]}"]
    if _URL.match(source):
        ready = "+" in source.partition(":")[0] or _ARCHIVE.search(source)
        return [source if ready else f"git+{source}"]
    requirements = import_vendored("packaging.requirements")
    try:
        name = requirements.Requirement(source).name
    except requirements.InvalidRequirement:
        raise ValueError(
            f"source {without_credentials(source)!r} is not a folder (./name), URL or requirement"
        ) from None
    # A prebuilt wheel would not test this node's compilers.
    return ["--no-binary", name, source]


def copy_project(folder: Path, copy: Path) -> None:
    """Copy a project, since pip builds in place and the user's files must stay as they are."""
    folder = folder.resolve()

    def ignored(parent: str, names: list[str]) -> list[str]:
        return [name for name in names if not _is_source(Path(parent, name))]

    shutil.copytree(folder, copy, symlinks=True, ignore=ignored)
    for parent, folders, files in os.walk(copy):
        # The copy must be writable, even if the project is read-only.
        os.chmod(parent, 0o700)
        for link in filter(Path.is_symlink, (Path(parent, name) for name in folders + files)):
            target = Path(os.path.realpath(folder / link.relative_to(copy)))
            link.unlink()
            link.symlink_to(
                copy / target.relative_to(folder) if target.is_relative_to(folder) else target
            )


def _is_source(path: Path) -> bool:
    if path.is_symlink() or path.is_file():
        return True
    # Objects left by an earlier build would be linked without being compiled here.
    stale = path.name == "build" and any(any(path.glob(mark)) for mark in _BUILD_OUTPUT)
    return path.is_dir() and not stale and not (path / "pyvenv.cfg").exists()

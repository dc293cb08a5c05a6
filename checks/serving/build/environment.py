"""A virtual environment that sees this interpreter's packages and cannot change them."""

from __future__ import annotations

import os
import site
import sys
import sysconfig
import venv
from pathlib import Path


def create(root: Path) -> Path:
    """Make the environment in `root` and return its interpreter."""
    venv.EnvBuilder(symlinks=True).create(root)
    # `system_site_packages` would give the base Python's packages, not those of a serving venv.
    # `addsitedir` also follows their .pth files, on which editable installs depend.
    lines = [f"import site; site.addsitedir({folder!a})\n" for folder in _package_folders()]
    (packages(root) / "serving-packages.pth").write_text("".join(lines))
    (root / "tmp").mkdir()
    return root / "bin/python"


def packages(root: Path) -> Path:
    scheme = "venv" if "venv" in sysconfig.get_scheme_names() else "posix_prefix"
    return Path(sysconfig.get_path("purelib", scheme, {"base": root, "platbase": root}))


def _package_folders() -> list[str]:
    folders = {*site.getsitepackages(), site.getusersitepackages()}
    return [entry for entry in sys.path if entry in folders]


def variables(root: Path, jobs: int) -> dict[str, str]:
    """The environment variables for every program of the build."""
    programs = [root / "bin", Path(sys.executable).parent, os.environ.get("PATH", os.defpath)]
    return {
        "PATH": os.pathsep.join(map(str, programs)),
        "VIRTUAL_ENV": str(root),
        "TMPDIR": str(root / "tmp"),
        "MAX_JOBS": str(jobs),
        "CMAKE_BUILD_PARALLEL_LEVEL": str(jobs),
        "CARGO_BUILD_JOBS": str(jobs),
        "MAKEFLAGS": f"{os.environ.get('MAKEFLAGS', '')} -j{jobs}".strip(),
        # Importing the serving packages must not write beside them.
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTHONUNBUFFERED": "1",
        "GIT_TERMINAL_PROMPT": "0",
        "PIP_NO_INPUT": "1",
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    }


def pip(root: Path, *arguments: str | Path) -> list[str | Path]:
    return [root / "bin/python", "-m", "pip", *arguments]


def pip_install(root: Path, *arguments: str | Path) -> list[str | Path]:
    """Install into `root`, even if the node's pip.conf or PIP_TARGET names another place."""
    return pip(
        root, "install", "--no-user", "--target=", "--root=/", f"--prefix={root}", *arguments
    )

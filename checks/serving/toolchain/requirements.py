"""What a spec asks of the toolchain: tools with their versions, and GPU architectures."""

from __future__ import annotations

import re
from collections.abc import Iterable

from fleetcheck.checks.lib.vendored import import_vendored
from fleetcheck.checks.serving.toolchain.tools import TOOLS

_OTHER_NAMES = {"c++": "cxx", "python-headers": "python_headers"}
_ARCH_OF = {"nvcc": r"sm_\d{2,3}[af]?", "hipcc": r"gfx\d{1,2}[0-9a-f]{2}(:[a-z]+[+-])*"}


def required_versions(entries: Iterable[str]) -> dict[str, str]:
    """Read `ninja` or `nvcc>=12.8` into each tool's version range. Raises ValueError."""
    specifiers = import_vendored("packaging.specifiers")
    ranges: dict[str, str] = {}
    for entry in entries:
        written, *rest = re.split(r"(?=[<>=!~])", entry, maxsplit=1)
        name, versions = _OTHER_NAMES.get(written.strip(), written.strip()), "".join(rest)
        if name not in TOOLS:
            raise ValueError(f"require: {entry!r} is not one of {', '.join(TOOLS)}")
        try:
            specifiers.SpecifierSet(versions)
        except specifiers.InvalidSpecifier:
            raise ValueError(f"require: cannot read {entry!r}; write it as nvcc>=12.8") from None
        ranges[name] = ",".join(filter(None, (ranges.get(name), versions)))
    return ranges


def satisfies(version: str, versions: str) -> bool:
    """Compare only as many version parts as the bound has: 12.8.93 is `==12.8` and `<=12.8`."""
    return all(
        bound.contains(".".join(version.split(".")[: bound.version.count(".") + 1]))
        for bound in import_vendored("packaging.specifiers").SpecifierSet(versions)
    )


def compiler_for(arch: str) -> str | None:
    return next((name for name, form in _ARCH_OF.items() if re.fullmatch(form, arch)), None)

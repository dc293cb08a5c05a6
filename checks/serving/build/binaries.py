"""Which kinds of compiled code a package holds, read from the sections of its ELF files."""

from __future__ import annotations

import struct
from collections.abc import Iterable
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import BinaryIO

_BACKEND_OF_SECTION = {b".nv_fatbin": "cuda", b".hip_fatbin": "rocm"}
_BACKEND_OF_KERNEL_FILE = {".cubin": "cuda", ".fatbin": "cuda", ".ptx": "cuda", ".hsaco": "rocm"}
_ELF64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"
_MAX_NAME_BYTES = 1 << 24


def compiled_backends(files: Iterable[Path]) -> set[str]:
    """The backends (cpu, cuda, rocm) for which these files have code that this Python can load."""
    found = set()
    for file in files:
        if file.suffix in _BACKEND_OF_KERNEL_FILE:
            found.add(_BACKEND_OF_KERNEL_FILE[file.suffix])
        elif ".so" in file.suffixes and not _for_another_python(file):
            with file.open("rb") as stream:
                names = section_names(stream)
            found |= {backend for name, backend in _BACKEND_OF_SECTION.items() if name in names}
            found |= {"cpu"} if names else set()
    return found


def _for_another_python(file: Path) -> bool:
    # Source archives sometimes include binaries built on their author's machine.
    return ".cpython-" in file.name and not file.name.endswith(EXTENSION_SUFFIXES[0])


def section_names(stream: BinaryIO) -> set[bytes]:
    """The names of an ELF file's sections; none if it is anything else."""
    header = stream.read(64)
    if not header.startswith(_ELF64_LITTLE_ENDIAN):
        return set()
    try:
        table, entry_size, names_index = struct.unpack_from("<Q10xH2xH", header, 0x28)
        stream.seek(table + names_index * entry_size + 0x18)
        offset, size = struct.unpack("<QQ", stream.read(16))
        stream.seek(offset)
    except (struct.error, OverflowError, OSError, ValueError):
        return set()
    return set(stream.read(min(size, _MAX_NAME_BYTES)).split(b"\0")) - {b""}

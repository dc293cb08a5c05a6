"""What torch was built with, read from its files: importing it takes seconds."""

from __future__ import annotations

import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path


@dataclass(frozen=True)
class TorchBuild:
    version: str
    cuda: str | None
    hip: str | None
    # The C++ standard under which it compiles extensions, such as `c++17`.
    standard: str


def read_torch_build() -> TorchBuild | None:
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    folder = Path(spec.origin).parent
    values = dict(
        re.findall(r"^(\w+)[^=\n]*= *['\"]([^'\"]+)", _source(folder / "version.py"), re.MULTILINE)
    )
    standards = re.findall(r"-std=(c\+\+\d\d)", _source(folder / "utils/cpp_extension.py"))
    return TorchBuild(
        version=values.get("__version__", "of unknown version"),
        cuda=values.get("cuda"),
        hip=values.get("hip"),
        standard=max(standards, default="c++17"),
    )


def _source(file: Path) -> str:
    return file.read_text(encoding="utf-8", errors="replace") if file.is_file() else ""

"""Fetches just enough of a hub model to build its graphs: its config, or its GGUF headers."""

from __future__ import annotations

from pathlib import Path
from posixpath import basename
from typing import BinaryIO, cast

from fleetcheck.checks.lib.formats.gguf_header import read_gguf
from fleetcheck.checks.lib.formats.layout import format_of
from fleetcheck.checks.lib.formats.locate import gguf_models, with_quantization
from fleetcheck.checks.lib.text import some
from fleetcheck.checks.serving.graph_ops.sources import (
    DEFAULT_QUANT,
    GgufModel,
    TransformersModel,
    gguf_model,
)
from fleetcheck.coordinator.commands.ops.repository import Repository
from fleetcheck.coordinator.errors import UsageError

_CONFIG = "config.json"
_MAX_CONFIG_BYTES = 32 << 20
# Ranges double from the first size to the second, so little beyond the header is fetched.
_MIN_RANGE_BYTES, _MAX_RANGE_BYTES = 32 << 10, 2 << 20
_MAX_HEADER_BYTES = 256 << 20


def fetch_description(
    repo: str, revision: str | None, quant: str | None, scratch: Path, *, prefer_gguf: bool
) -> GgufModel | TransformersModel:
    """`prefer_gguf` decides for a repository that has weights in has_transformers_model forms."""
    repository = Repository(repo, revision)
    names = repository.list_files()
    formats = set(map(format_of, names))
    has_transformers_model = bool(formats & {"safetensors", "pytorch"}) and _CONFIG in names
    if quant or ("gguf" in formats and (prefer_gguf or not has_transformers_model)):
        parts = _parts_of(names, quant or DEFAULT_QUANT, repo)
        copies = [_copy_header(repository, name, scratch) for name in parts]
        return gguf_model(copies[0])
    if _CONFIG not in names:
        raise UsageError(f"{repo} has neither a GGUF nor a {_CONFIG}")
    (scratch / _CONFIG).write_bytes(repository.fetch(_CONFIG, 0, _MAX_CONFIG_BYTES).data)
    return TransformersModel(scratch, repo)


def _parts_of(names: list[str], quant: str, repo: str) -> list[str]:
    """One quantization's files, in order."""
    models = gguf_models(names)
    found = with_quantization(models, quant)
    if len(found) == 1:
        return models[found[0]]
    if found:
        raise UsageError(f"{quant} matches {some(found)} in {repo}: give more of the name")
    available = some(list(models), 40) or "no GGUF"
    raise UsageError(
        f"{repo} has no {quant} file; it has {available}\nfix: name one as {repo}:QUANT"
    )


def _copy_header(repository: Repository, name: str, scratch: Path) -> Path:
    """Write a sparse file. llama.cpp checks the file's size, but reads only the header."""
    remote = _RemoteFile(repository, name)
    header = read_gguf(cast(BinaryIO, remote), remote.size, name)
    remote.extend_to(header.header_end)
    path = scratch / basename(name)
    with path.open("wb") as copy:
        copy.write(remote.data[: header.header_end])
        copy.truncate(remote.size)
    return path


class _RemoteFile:
    """A remote file. Its start is downloaded as far as it is read."""

    def __init__(self, repository: Repository, name: str) -> None:
        self._repository, self._name, self._position = repository, name, 0
        first = repository.fetch(name, 0, _MIN_RANGE_BYTES)
        self.data, self.size = bytearray(first.data), first.file_size

    def seek(self, position: int) -> None:
        self._position = position

    def read(self, count: int) -> bytes:
        """May give fewer bytes than asked for."""
        self.extend_to(self._position + 1)
        data = bytes(self.data[self._position : self._position + count])
        self._position += len(data)
        return data

    def extend_to(self, end: int) -> None:
        if end > _MAX_HEADER_BYTES:
            raise UsageError(f"the header of {self._name} runs past {_MAX_HEADER_BYTES:,} bytes")
        while len(self.data) < min(end, self.size):
            count = min(len(self.data), _MAX_RANGE_BYTES)
            part = self._repository.fetch(self._name, len(self.data), count)
            if part.file_size != self.size:
                raise UsageError(f"{self._name} changed while it was being read: try again")
            self.data += part.data

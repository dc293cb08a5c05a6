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
from fleetcheck.coordinator.commands.ops.hub_client import Repository
from fleetcheck.coordinator.errors import UsageError

_CONFIG = "config.json"
_MOST_CONFIG_BYTES = 32 << 20
# Ranges double from the first size to the second, so little beyond the header is fetched.
_FIRST_RANGE, _LARGEST_RANGE = 32 << 10, 2 << 20
_MOST_HEADER_BYTES = 256 << 20


def fetch_description(
    repo: str, revision: str | None, quant: str | None, scratch: Path, *, prefer_gguf: bool
) -> GgufModel | TransformersModel:
    """`prefer_gguf` decides for a repository that has weights in both forms."""
    repository = Repository(repo, revision)
    names = repository.list_files()
    formats = set(map(format_of, names))
    both = bool(formats & {"safetensors", "pytorch"}) and _CONFIG in names
    if quant or ("gguf" in formats and (prefer_gguf or not both)):
        parts = _parts_of(names, quant or DEFAULT_QUANT, repo)
        copies = [_copy_header(repository, name, scratch) for name in parts]
        return gguf_model(copies[0])
    if _CONFIG not in names:
        raise UsageError(f"{repo} has neither a GGUF nor a {_CONFIG}")
    (scratch / _CONFIG).write_bytes(repository.fetch(_CONFIG, 0, _MOST_CONFIG_BYTES).data)
    return TransformersModel(scratch, repo)


def _parts_of(names: list[str], quant: str, repo: str) -> list[str]:
    """One quantization's files, in order."""
    models = gguf_models(names)
    found = with_quantization(models, quant)
    if len(found) == 1:
        return models[found[0]]
    if found:
        raise UsageError(f"{quant} matches {some(found)} in {repo}: give more of the name")
    held = some(list(models), 40) or "no GGUF"
    raise UsageError(f"{repo} has no {quant} file; it has {held}\nfix: name one as {repo}:QUANT")


def _copy_header(repository: Repository, name: str, scratch: Path) -> Path:
    """Write the header, then a hole: llama.cpp checks the file's size, but reads no further."""
    remote = _RemoteStart(repository, name)
    header = read_gguf(cast(BinaryIO, remote), remote.size, name)
    remote.extend_to(header.header_end)
    path = scratch / basename(name)
    with path.open("wb") as copy:
        copy.write(remote.held[: header.header_end])
        copy.truncate(remote.size)
    return path


class _RemoteStart:
    """The start of a remote file, which grows as it is read."""

    def __init__(self, repository: Repository, name: str) -> None:
        self._repository, self._name, self._position = repository, name, 0
        first = repository.fetch(name, 0, _FIRST_RANGE)
        self.held, self.size = bytearray(first.data), first.file_size

    def seek(self, position: int) -> None:
        self._position = position

    def read(self, count: int) -> bytes:
        """May give fewer bytes than asked for."""
        self.extend_to(self._position + 1)
        data = bytes(self.held[self._position : self._position + count])
        self._position += len(data)
        return data

    def extend_to(self, end: int) -> None:
        if end > _MOST_HEADER_BYTES:
            raise UsageError(f"the header of {self._name} runs past {_MOST_HEADER_BYTES:,} bytes")
        while len(self.held) < min(end, self.size):
            count = min(len(self.held), _LARGEST_RANGE)
            part = self._repository.fetch(self._name, len(self.held), count)
            if part.file_size != self.size:
                raise UsageError(f"{self._name} changed while it was being read: try again")
            self.held += part.data

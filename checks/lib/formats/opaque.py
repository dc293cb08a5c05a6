"""What can be told of weight files whose tensors are not listed: pickles and ONNX."""

from __future__ import annotations

from typing import BinaryIO

from fleetcheck.checks.lib.formats.faults import fault, refusal
from fleetcheck.checks.lib.formats.tensors import Header
from fleetcheck.checks.lib.formats.wrong_file import HEAD_BYTES, diagnose
from fleetcheck.checks.observations import FindingError, NotChecked

_ZIP_END = b"PK\x05\x06"
_ZIP_END_WITHIN = 22 + 65_535


def read_pickle(stream: BinaryIO, size: int, name: str) -> Header:
    """Check that a torch.save file is one and, if it is a zip, that its end arrived."""
    head = stream.read(HEAD_BYTES)
    if head.startswith(b"PK\x03\x04"):
        stream.seek(max(0, size - _ZIP_END_WITHIN))
        if _ZIP_END not in stream.read(_ZIP_END_WITHIN):
            raise refusal("truncated", name, f"ends at byte {size:,} without its zip directory")
    elif not head.startswith(b"\x80"):
        other = fault("wrong_file", name, f"starts with {head[:8]!r}, not as torch.save writes")
        raise FindingError(diagnose(head, size, name, "a PyTorch file") or other)
    return _unlisted(size, name, "its tensors: a pickle is never loaded; convert it to safetensors")


def read_onnx(stream: BinaryIO, size: int, name: str) -> Header:
    """Check only that the file is nothing else."""
    if wrong := diagnose(stream.read(HEAD_BYTES), size, name, "an ONNX file"):
        raise FindingError(wrong)
    return _unlisted(size, name, "its length and tensors: ONNX files are not parsed")


def _unlisted(size: int, name: str, reason: str) -> Header:
    return Header(
        size=size,
        header_end=0,
        data_start=0,
        tensors=(),
        metadata={},
        not_checked=[NotChecked(name, reason)],
    )

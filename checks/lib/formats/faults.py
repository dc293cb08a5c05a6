"""The findings that reading a checkpoint can give, whichever kind reads it."""

from __future__ import annotations

from fleetcheck.checks.base import CodeInfo
from fleetcheck.checks.observations import Finding, FindingError, Severity

COPY_AGAIN = "copy this file again"
CHECK_STORAGE = "check the disk or mount, and the kernel log"
# For one file.
MAX_FINDINGS = 200

# A kind that passes these findings on declares them: `codes = {**LOCATE_CODES, ...}`.
LOCATE_CODES = {
    "checkpoint.missing": CodeInfo(
        "The model, or a file that it needs, is not on this node.", "replace_file"
    ),
    "checkpoint.dangling_link": CodeInfo(
        "A file is a link whose target does not exist.", "replace_file"
    ),
    "checkpoint.unreadable": CodeInfo("A file or folder could not be read.", "replace_file"),
    "checkpoint.ambiguous": CodeInfo("A quantization's name matches several files.", "fix_spec"),
}
READ_CODES = {
    **LOCATE_CODES,
    "checkpoint.wrong_file": CodeInfo(
        "A file is something else: a Git LFS pointer, a web page, zeros.", "replace_file"
    ),
    "checkpoint.truncated": CodeInfo(
        "A file is empty, or shorter than its header says.", "replace_file"
    ),
    "checkpoint.trailing_bytes": CodeInfo("A file is longer than its header says.", "replace_file"),
    "checkpoint.bad_header": CodeInfo("A header is malformed, or exceeds a limit.", "replace_file"),
    "checkpoint.bad_tensor": CodeInfo(
        "A tensor's type, shape and place in the file do not agree.", "replace_file"
    ),
    "checkpoint.bad_index": CodeInfo("The index of the shards is malformed.", "replace_file"),
    "checkpoint.index_mismatch": CodeInfo(
        "The index or the split's numbering disagrees with the files.", "replace_file"
    ),
    "checkpoint.duplicate_tensor": CodeInfo("A tensor is stored twice.", "replace_file"),
}


def fault(
    code: str, subject: str, message: str, hint: str = COPY_AGAIN, severity: Severity = "fail"
) -> Finding:
    """Make one of the findings above; `code` is the part after `checkpoint.`."""
    return Finding(
        f"checkpoint.{code}", severity=severity, subject=subject, message=message, hint=hint
    )


def refusal(code: str, subject: str, message: str, hint: str = COPY_AGAIN) -> FindingError:
    """Make the error for a finding that stops the reader."""
    return FindingError(fault(code, subject, message, hint))

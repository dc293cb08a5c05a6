"""The findings that reading a checkpoint can give, whichever kind reads it."""

from __future__ import annotations

from fleetcheck.checks.observations import Finding, FindingError, Severity

COPY_AGAIN = "copy this file again"
CHECK_STORAGE = "check the disk or mount, and the kernel log"
# For one file.
MAX_FINDINGS = 200

# A kind that passes these findings on declares them: `codes = {**LOCATE_CODES, ...}`.
LOCATE_CODES = {
    "checkpoint.missing": "The model, or a file that it needs, is not on this node.",
    "checkpoint.dangling_link": "A file is a link whose target does not exist.",
    "checkpoint.unreadable": "A file or folder could not be read.",
    "checkpoint.ambiguous": "A quantization's name matches several files.",
}
READ_CODES = {
    **LOCATE_CODES,
    "checkpoint.wrong_file": "A file is something else: a Git LFS pointer, a web page, zeros.",
    "checkpoint.truncated": "A file is empty, or shorter than its header says.",
    "checkpoint.trailing_bytes": "A file is longer than its header says.",
    "checkpoint.bad_header": "A header is malformed, or exceeds a limit.",
    "checkpoint.bad_tensor": "A tensor's type, shape and place in the file do not agree.",
    "checkpoint.bad_index": "The index of the shards is malformed.",
    "checkpoint.index_mismatch": "The index or the split's numbering disagrees with the files.",
    "checkpoint.duplicate_tensor": "A tensor is stored twice.",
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

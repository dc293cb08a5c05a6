"""The errors that prevent listing a model's operations."""

from __future__ import annotations

from fleetcheck.checks.observations import Finding, FindingError

EXPORT_CODES = {
    "graph_ops.no_library": "llama.cpp's shared library was not found, or does not load.",
    "graph_ops.unknown_layout": "The library's structures cannot be read from its headers.",
    "graph_ops.not_exported": "The library could not build this model's graphs.",
    "graph_ops.bad_file": "A file of operations is malformed, or is for another build or release.",
}


def export_error(code: str, subject: object, message: str, hint: str) -> FindingError:
    """Make one of the findings above; `code` is the part after `graph_ops.`."""
    return FindingError(
        Finding(
            f"graph_ops.{code}", severity="error", subject=str(subject), message=message, hint=hint
        )
    )

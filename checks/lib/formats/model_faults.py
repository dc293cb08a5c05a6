"""The findings of the `model` kind."""

from __future__ import annotations

from fleetcheck.checks.lib.text import shortened
from fleetcheck.checks.observations import Finding, Severity

MODEL_CODES = {
    "model.bad_config": "A settings file is not valid JSON, or transformers refuses it.",
    "model.unknown_type": "The serving transformers does not know the `model_type`.",
    "model.wrong_type": "The `model_type` is not the one asked for.",
    "model.newer_config": "The config was saved by a newer major version of transformers.",
    "model.remote_code": "The model needs its own code, and `trust_remote_code` is not set.",
    "model.missing_tensor": "The model needs a tensor that the checkpoint lacks.",
    "model.wrong_shape": "A tensor's shape does not match the config.",
    "model.unused_tensor": "The checkpoint has layers or biases that the config leaves out.",
    "model.quantization": "A quantized weight lacks its scales, or does not match the config.",
    "model.bad_tokenizer": "The tokenizer is missing, does not load, or encodes nothing.",
    "model.vocabulary": "The tokenizer and the embedding disagree in size.",
}
SAME_SOURCE = "take the config and all weights from one revision of one model"


def fault(
    code: str, subject: str, message: str, hint: str = SAME_SOURCE, severity: Severity = "fail"
) -> Finding:
    """Make one of the findings above; `code` is the part after `model.`."""
    return Finding(
        f"model.{code}", severity=severity, subject=shortened(subject), message=message, hint=hint
    )


def needs_remote_code(subject: str) -> Finding:
    return fault(
        "remote_code",
        subject,
        "loads only by running the checkpoint's own code, which was not run",
        "if you trust that code, set `trust_remote_code: true`, here and on the server",
        "error",
    )

"""Finds a model's quantization settings, wherever its tool put them."""

from __future__ import annotations

from fleetcheck.checks.lib.formats.config import Part, Settings, nested_items
from fleetcheck.checks.model.model.quantization.schemes import mapping

_KEYS = ("quantization_config", "compression_config", "quantization")
_MODELOPT_FILE = "hf_quant_config.json"
_SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "", _MODELOPT_FILE: "modelopt"}


def quantization_config(part: Part, settings: Settings) -> Settings:
    """The settings, with a `quant_method` and the `model_type`; empty when there are none."""
    found = (mapping(value) for key, value in nested_items(settings) if key in _KEYS)
    config = next(filter(None, found), None)
    if config is None and (file := next(filter(part.has, _SIDE_FILES), None)):
        config = {"quant_method": _SIDE_FILES[file], **part.read(file)}
    if config is None:
        # Remote code has settings of its own, such as ChatGLM's `quantization_bit`.
        own = "auto_map" in settings and any(v and "quant" in key for key, v in settings.items())
        return {"quant_method": "unknown"} if own else {}
    method = _method(config)
    if method == "modelopt":
        # config.json repeats a part of this file, and has the last word.
        beside = part.read(_MODELOPT_FILE) if part.has(_MODELOPT_FILE) else {}
        config = {**mapping(beside.get("quantization")), **config}
        config |= mapping(config.get("quantization"))
    return {**config, "quant_method": method, "model_type": settings.get("model_type")}


def _method(config: Settings) -> str:
    named = str(config.get("quant_method") or "").lower()
    if config.get("checkpoint_format") in ("marlin", "bitblas"):
        return str(config["checkpoint_format"])
    if named.startswith("modelopt") or (not named and config.keys() & {"quant_algo", "producer"}):
        return "modelopt"
    if not named and (config.get("load_in_4bit") or config.get("load_in_8bit")):
        return "bitsandbytes"
    return {"compressed_tensors": "compressed-tensors"}.get(named, named) or "unknown"

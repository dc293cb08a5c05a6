"""llama.cpp's two parameter structs, which change from build to build."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from typing import Any

from fleetcheck.checks.serving.graph_ops.ggml.layout import LayoutError
from fleetcheck.checks.serving.graph_ops.ggml.library import Library
from fleetcheck.checks.serving.graph_ops.records import Settings

_SPARE_BYTES = 1024
# Defaults that have not changed in years. With another build's header, some would read wrongly.
_MODEL_DEFAULTS = {"vocab_only": 0, "check_tensors": 0, "use_extra_bufts": 1, "no_alloc": 0}
_CONTEXT_DEFAULTS = {
    "n_seq_max": 1,
    "pooling_type": -1,
    "rope_freq_base": 0,
    "type_k": 1,
    "type_v": 1,
    "embeddings": 0,
    "offload_kqv": 1,
}
# The library keeps pointers to these, so they live as long as the worker does.
_keep_alive: list[object] = []


def model_parameters(library: Library, overrides: Mapping[str, int | str]) -> Any:
    """Parameters that load a model's description, on no device and without its weights."""
    params = _defaults(library, "model", _MODEL_DEFAULTS, "devices", "n_gpu_layers", "kv_overrides")
    params.no_alloc, params.use_extra_bufts, params.n_gpu_layers = True, False, 0
    if hasattr(params, "use_mmap"):
        params.use_mmap = False
    elif hasattr(params, "load_mode"):
        params.load_mode = library.headers.constant("llama_load_mode", "LLAMA_LOAD_MODE_NONE")
    else:
        raise LayoutError("struct llama_model_params has neither use_mmap nor load_mode")
    _keep_alive.append(no_devices := (ctypes.c_void_p * 1)())
    params.devices = ctypes.addressof(no_devices)
    if overrides:
        _keep_alive.append(entries := _override_entries(library, overrides))
        params.kv_overrides = ctypes.addressof(entries)
    return params


def context_parameters(library: Library, settings: Settings) -> Any:
    params = _defaults(library, "context", _CONTEXT_DEFAULTS, "n_ctx", "n_batch", "n_ubatch")
    params.n_ctx, params.n_seq_max = settings.context, settings.parallel
    params.n_batch, params.n_ubatch = max(params.n_batch, settings.ubatch), settings.ubatch
    if hasattr(params, "swa_full"):
        # llama.cpp's programs differ from its library on this default.
        params.swa_full = False
    return params


def _defaults(library: Library, what: str, expected: Mapping[str, int], *needed: str) -> Any:
    name = f"llama_{what}_params"
    struct = library.headers.struct(name, *expected, *needed, spare=_SPARE_BYTES)
    params = library.function(f"llama_{what}_default_params", struct)()
    pointers = {field: None for field, kind in struct._fields_ if kind is ctypes.c_void_p}
    for field, value in {**pointers, **expected}.items():
        if (found := getattr(params, field)) != value:
            raise LayoutError(f"the default {name}.{field} reads as {found}, not as {value}")
    return params


def _override_entries(library: Library, overrides: Mapping[str, int | str]) -> Any:
    """An entry with an empty key ends the list."""
    entry = library.headers.struct("llama_model_kv_override", "tag", "key", "val_i64", "val_str")
    entries = (entry * (len(overrides) + 1))()
    for item, (key, value) in zip(entries, overrides.items(), strict=False):
        tag = f"LLAMA_KV_OVERRIDE_TYPE_{'STR' if isinstance(value, str) else 'INT'}"
        item.tag = library.headers.constant("llama_model_kv_override_type", tag)
        item.key = key.encode()[: entry.key.size - 1]
        if isinstance(value, str):
            item.val_str = value.encode()
        else:
            item.val_i64 = value
    return entries

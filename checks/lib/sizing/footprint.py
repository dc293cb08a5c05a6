"""What a checkpoint needs in GPU memory: its weights, and the shape of its cache."""

from __future__ import annotations

import posixpath
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass

from fleetcheck.checks.lib.formats.checkpoint import Checkpoint
from fleetcheck.checks.lib.formats.config import (
    GENERATOR_SUFFIXES,
    Part,
    Settings,
    architecture_of,
    load_config,
    read_settings,
)
from fleetcheck.checks.lib.formats.layout import PIPELINE_INDEX
from fleetcheck.checks.lib.formats.weight_sets import WeightSet
from fleetcheck.checks.lib.sizing import kv_cache
from fleetcheck.checks.lib.sizing.kv_cache import KvCache
from fleetcheck.checks.observations import FindingError


@dataclass(frozen=True, kw_only=True)
class Footprint:
    weights: int
    # What loading float32 tensors at 16 bits would save.
    saved_at_16_bits: int
    # None if the size is unknown. It has no layers if the model keeps no cache.
    cache: KvCache | None
    # Its usual servers can leave some weights in the host's memory.
    offloads: bool
    # The name of the GGUF that was measured, if the folder has several.
    chosen: str = ""


def footprint(checkpoint: Checkpoint) -> Footprint:
    """Raises a FindingError for a config that does not parse."""
    sets, alternatives = _served_sets(checkpoint)
    largest = max(sets, key=_stored_bytes)
    root = Part(checkpoint.folder)
    cache: KvCache | None = KvCache([], None)
    is_transformers = root.has("config.json") and not root.has(PIPELINE_INDEX)
    if largest.format == "gguf":
        cache = kv_cache.from_gguf(largest) or cache
    elif is_transformers:
        cache = _cache_of(root, read_settings(root))
    elif root.has("params.json"):
        cache = None
    tensors = [t for weights in sets if weights.format != "gguf" for t in weights.tensors]
    return Footprint(
        weights=sum(map(_stored_bytes, sets)),
        saved_at_16_bits=sum(tensor.nbytes // 2 for tensor in tensors if tensor.dtype == "F32"),
        cache=cache,
        offloads=largest.format == "gguf" or not is_transformers,
        chosen=largest.name if alternatives else "",
    )


def _stored_bytes(weights: WeightSet) -> int:
    return sum(sum(t.nbytes for t in file.tensors) or file.size for file in weights.files)


def _served_sets(checkpoint: Checkpoint) -> tuple[list[WeightSet], bool]:
    """Take the smallest of each role: quantizations and variants are served one at a time."""
    roles = defaultdict(list)
    for weights in checkpoint.sets:
        folder, name = posixpath.split(weights.name)
        if weights.format == "gguf":
            roles["projector" if "mmproj" in name.lower() else "gguf"].append(weights)
        elif name.startswith(("model.", "consolidated", "diffusion_pytorch_model")):
            roles[f"{folder}/"].append(weights)
        else:
            roles[weights.name].append(weights)
    smallest = [min(choices, key=_stored_bytes) for choices in roles.values()]
    return smallest, len(roles.get("gguf", ())) > 1


def _cache_of(root: Part, settings: Settings) -> KvCache | None:
    architecture = architecture_of(settings)
    generates = (
        architecture.endswith(GENERATOR_SUFFIXES) or "auto_map" in settings or not architecture
    )
    if not generates:
        return KvCache([], None)
    if settings.get("is_encoder_decoder"):
        return None
    if kv_cache.relies_on_defaults(settings):
        # Without transformers, the file's own figures give a lower bound or nothing.
        with suppress(ImportError, FindingError):
            settings = load_config(root, settings).to_dict()
    return kv_cache.from_settings(settings)

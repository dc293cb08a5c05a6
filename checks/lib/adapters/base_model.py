"""Describes the model that an adapter is put on: its modules and their widths."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from fleetcheck.checks.lib.formats.checkpoint import read_checkpoint
from fleetcheck.checks.lib.formats.config import Part, Settings, read_settings
from fleetcheck.checks.lib.formats.locate import locate_folder
from fleetcheck.checks.lib.formats.tensors import Tensor
from fleetcheck.checks.lib.formats.weight_sets import WeightSet
from fleetcheck.checks.observations import FindingError

# A size under its names in config.json, in Mistral's params.json, and in a GGUF.
_SIZE_KEYS = {
    "hidden": ("hidden_size", "n_embd", "dim", "embedding_length"),
    "layers": ("num_hidden_layers", "n_layer", "n_layers", "block_count"),
    "vocabulary": ("vocab_size",),
}
_DECODER_LAYER = re.compile(r"((model|language_model)\.)*layers\.(?P<number>[0-9]{1,9})\..*")
_READS_HIDDEN = re.compile(r".*\.[0-9]+\.(self_attn\.(q|k|v|qkv)|mlp\.(gate|up|gate_up))_proj")
_WRITES_HIDDEN = re.compile(r".*\.[0-9]+\.(self_attn\.o|mlp\.down)_proj")


class Widths(NamedTuple):
    """A matrix's size. Packing may hide either width, or show only their product."""

    outputs: int | None = None
    inputs: int | None = None
    elements: int | None = None

    def allows(self, outputs: int, inputs: int) -> bool:
        actual = (outputs, inputs, outputs * inputs)
        return all(own in (None, value) for own, value in zip(self, actual, strict=True))


@dataclass(frozen=True, kw_only=True)
class BaseModel:
    # From the headers. Empty unless there are intact safetensors under transformers' names.
    modules: Mapping[str, Widths]
    hidden: int | None
    layers: int | None
    vocabulary: int | None

    @cached_property
    def has_final_names(self) -> bool:
        """transformers keeps the names of layers like Llama's. It renames many others on load."""
        return any(name.endswith(".self_attn.o_proj") for name in self.modules)

    def lacks_layer_of(self, module: str) -> bool:
        match = _DECODER_LAYER.fullmatch(module)
        return bool(match and self.layers and int(match["number"]) >= self.layers)

    def configured_widths(self, module: str) -> Widths:
        """What the config alone says of a module."""
        if module.rpartition(".")[2] in ("lm_head", "embed_tokens"):
            return Widths(self.vocabulary, self.hidden)
        if not is_in_decoder(module):
            return Widths()
        return Widths(
            self.hidden if _WRITES_HIDDEN.fullmatch(module) else None,
            self.hidden if _READS_HIDDEN.fullmatch(module) else None,
        )


def is_in_decoder(module: str) -> bool:
    return _DECODER_LAYER.fullmatch(module) is not None


def read_base(model: Path | str) -> BaseModel:
    """Read a path or hub id. The config is enough; with neither it nor weights, a FindingError."""
    part = Part(locate_folder(model))
    try:
        settings = read_settings(part) if part.has("config.json") else {}
    except FindingError as error:
        raise FindingError(replace(error.finding, path=str(part.folder / "config.json"))) from error
    try:
        sets = [weights for weights in read_checkpoint(model).sets if "/" not in weights.name]
    except FindingError:
        if not settings:
            raise
        sets = []
    sizes = _sizes(part, settings, sets)
    hidden, layers, vocabulary = (
        next((sizes[key] for key in keys if type(sizes.get(key)) is int), None)
        for keys in _SIZE_KEYS.values()
    )
    stored: dict[str, dict[str, Tensor]] = defaultdict(dict)
    named = [weights for weights in sets if _has_transformers_names(weights)]
    for tensor in (t for weights in named if all(w.intact for w in named) for t in weights.tensors):
        module, _, leaf = tensor.name.rpartition(".")
        stored[module][leaf] = tensor
    return BaseModel(
        modules={module: _stored_widths(parts) for module, parts in stored.items()},
        hidden=hidden,
        layers=layers,
        vocabulary=vocabulary,
    )


def _has_transformers_names(weights: WeightSet) -> bool:
    other_names = ("consolidated", "adapter_model")
    return weights.format == "safetensors" and not weights.name.startswith(other_names)


def _sizes(part: Part, settings: Settings, sets: list[WeightSet]) -> Settings:
    if settings:
        text = settings.get("text_config")
        return text if isinstance(text, dict) else settings
    if part.has("params.json"):
        return part.read("params.json")
    models = [w.metadata for w in sets if w.metadata.get("general.architecture") != "clip"]
    return {key.partition(".")[2]: value for found in models[:1] for key, value in found.items()}


def _stored_widths(parts: Mapping[str, Tensor]) -> Widths:
    weight = parts.get("weight") or parts.get("weight_packed") or parts.get("qweight")
    if weight is None or len(weight.shape) != 2:
        return Widths()
    rows, columns = weight.shape
    if "qweight" in parts:
        # AWQ packs the outputs, and GPTQ the inputs. Both keep a scale for each output.
        outputs = parts["scales"].shape[-1:] if "scales" in parts else ()
        order = parts.get("g_idx")
        inputs = order.elements if order else rows if outputs and outputs[0] > columns else None
        return Widths(outputs[0] if outputs else None, inputs)
    if weight.dtype.startswith(("F", "BF")) and columns > 1:
        return Widths(rows, columns)
    if columns == 1:
        # bitsandbytes keeps 4-bit values in one column.
        return Widths(elements=2 * weight.nbytes) if rows > 1 else Widths()
    scales = [tensor for leaf, tensor in parts.items() if "scale" in leaf or leaf == "SCB"]
    return Widths(rows if any(scale.shape[:1] == (rows,) for scale in scales) else None)

"""Checks quantized tensors' companions, and derives the shapes of the unquantized weights."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fleetcheck.checks.lib.formats.config import Part, Settings, nested_items
from fleetcheck.checks.lib.formats.model_faults import fault
from fleetcheck.checks.lib.formats.tensors import Tensor
from fleetcheck.checks.lib.text import shortened
from fleetcheck.checks.model.model.companions import REQUANTIZE, is_companion, missing_companions
from fleetcheck.checks.model.model.loading import Shape
from fleetcheck.checks.observations import Finding

_PLAIN_TYPES = {"F16", "BF16", "F32", "F64"}
_SIDE_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "unknown",
    "hf_quant_config.json": "modelopt",
}
# bitsandbytes names its companions `weight.absmax`, `weight.quant_map` and so on.
_NAME = re.compile(r"(.*?)\.?(weight\.(?:absmax|quant_\w+|nested_\w+)(?:\..*)?|[^.]*)", re.DOTALL)
_SCALES = ("weight_scale_inv", "weight_scale", "scale", "scale_weight")


@dataclass
class Unquantized:
    """A checkpoint as it would be without quantization."""

    method: str = ""
    shapes: dict[str, Shape] = field(default_factory=dict)
    # Weights that were quantized, and those among them whose true shape is not known.
    quantized: set[str] = field(default_factory=set)
    unknown_shapes: set[str] = field(default_factory=set)
    findings: list[Finding] = field(default_factory=list)

    @property
    def is_known_method(self) -> bool:
        return not self.method or self.method in _METHODS


@dataclass
class _Module:
    """The tensors of one layer, by the last part of their names."""

    name: str
    parts: dict[str, Tensor]
    scheme: Settings
    plain: Unquantized

    def report(self, part: str, message: str) -> None:
        self.plain.findings.append(fault("quantization", self.named(part), message, REQUANTIZE))

    def named(self, part: str) -> str:
        return f"{self.name}.{part}" if self.name else part

    def require(self, *choices: str, shape: Shape | None = None) -> None:
        present = next((part for part in choices if part in self.parts), None)
        if present is None:
            self.report(choices[0], f"is absent, but {self.plain.method} quantization needs it")
        elif shape is not None and _squeezed(self.parts[present].shape) != _squeezed(shape):
            actual = list(self.parts[present].shape)
            self.report(present, f"is {actual}, but its weight and the config give {list(shape)}")

    def unquantize(self, shape: Shape | None, part: str = "weight") -> None:
        """Replace the stored weight and its companions by one plain weight."""
        self.plain.shapes[self.named(part)] = shape or (1, 1)
        self.plain.quantized.add(self.named(part))
        if shape is None:
            self.plain.unknown_shapes.add(self.named(part))
        for companion in [name for name in self.parts if is_companion(name, part)]:
            del self.parts[companion]

    def matrix(self, part: str) -> tuple[int, int] | None:
        shape = self.parts[part].shape if part in self.parts else ()
        return (shape[0], shape[1]) if len(shape) == 2 else None


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _positive(value: object) -> int | None:
    return value if type(value) is int and value > 0 else None


def _mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}


def quantization_scheme(part: Part, settings: Settings) -> Settings:
    """The model's quantization_config, wherever its tool put it; empty when there is none."""
    for key, value in nested_items(settings):
        named = key in ("quantization_config", "compression_config", "quantization")
        if named and isinstance(value, dict) and value:
            by_bits = value.get("load_in_4bit") or value.get("load_in_8bit")
            if value.get("checkpoint_format") in ("marlin", "bitblas"):
                return {"quant_method": value["checkpoint_format"]}
            return {"quant_method": "bitsandbytes" if by_bits else "unknown", **value}
    for file, method in _SIDE_FILES.items():
        if part.has(file):
            return {"quant_method": method, **part.read(file)}
    # Remote code has settings of its own, such as ChatGLM's `quantization_bit`.
    own = "auto_map" in settings and any(v and "quant" in key for key, v in settings.items())
    return {"quant_method": "unknown"} if own else {}


def without_quantization(tensors: Iterable[Tensor], scheme: Settings) -> Unquantized:
    plain = Unquantized(shortened(scheme["quant_method"], 40).lower() if scheme else "")
    modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for tensor in tensors:
        name, _, part = tensor.name.rpartition(".")
        if ".weight." in tensor.name and (match := _NAME.fullmatch(tensor.name)):
            name, part = match.groups()
        modules[name][part] = tensor
    restore = _METHODS.get(plain.method, _other) if scheme else _undeclared
    from_peers = list(missing_companions(modules)) if scheme else []
    for name, parts in modules.items():
        restore(_Module(name, parts, scheme, plain))
        plain.shapes.update((tensor.name, tensor.shape) for tensor in parts.values())
    reported = {finding.subject.rpartition(".")[0] for finding in plain.findings}
    plain.findings += [f for f in from_peers if f.subject.rpartition(".")[0] not in reported]
    if not scheme and plain.quantized:
        message = f"has no quantization_config, but {shortened(min(plain.quantized))} is quantized"
        plain.findings = [fault("quantization", "config.json", message, REQUANTIZE)]
    elif _declares_quantized(plain.method, scheme) and not plain.quantized:
        message = f"declares {plain.method} quantization, but no tensor is quantized"
        plain.findings.append(fault("quantization", "config.json", message, REQUANTIZE))
    return plain


def _declares_quantized(method: str, scheme: Settings) -> bool:
    # compressed-tensors also describes dense weights, and a cache that alone is quantized.
    groups = _mapping(scheme.get("config_groups")).values()
    packed = "quantized" in str(scheme.get("format")) and any(
        _mapping(group).get("weights") for group in groups
    )
    compressed = packed and scheme.get("quantization_status") == "compressed"
    return compressed or method in ("fp8", "gptq", "awq")


def _undeclared(module: _Module) -> None:
    weight = module.parts.get("weight")
    narrow = weight is not None and weight.dtype not in _PLAIN_TYPES
    scaled = narrow and any(part in module.parts for part in (*_SCALES, "SCB", "weight.absmax"))
    # A loader would silently cast these integers to floats.
    integers = weight is not None and weight.dtype[0] in "IU" and len(weight.shape) > 1
    if scaled or integers or "qweight" in module.parts or "weight_packed" in module.parts:
        module.unquantize(None)


def _gptq(module: _Module) -> None:
    """`qweight` packs its inputs into 32-bit words; AWQ's packs its outputs."""
    if not module.parts.keys() & {"qweight", "qzeros", "g_idx"}:
        return
    scheme, awq = module.scheme, module.plain.method == "awq"
    bits, packed = _positive(scheme.get("bits")), module.matrix("qweight")
    layout = scheme.get("version") if awq else scheme.get("checkpoint_format")
    usual = str(layout or "gemm").lower().endswith(("gemm", "gptq", "gptq_v2"))
    uniform = not (scheme.get("dynamic") or scheme.get("extra_config"))
    module.require("qweight")
    if not (bits and packed and usual and uniform and module.parts["qweight"].dtype == "I32"):
        module.require("scales")
        if usual and scheme.get("zero_point", True):
            module.require("qzeros")
        module.unquantize(None)
        return
    rows, columns = packed
    inputs, outputs = (rows, columns * 32 // bits) if awq else (rows * 32 // bits, columns)
    group = _positive(scheme.get("group_size"))
    groups = math.ceil(inputs / group) if group else 1
    known = "group_size" in scheme
    module.require("scales", shape=(groups, outputs) if known else None)
    if scheme.get("zero_point", True):
        module.require("qzeros", shape=(groups, outputs * bits // 32) if known else None)
    if scheme.get("desc_act") or "g_idx" in module.parts:
        module.require("g_idx", shape=(inputs,))
    module.unquantize((outputs, inputs))


def _blocks(shape: Shape, block: object) -> Shape | None:
    """The shape of one scale for each block of a weight's last two dimensions."""
    if not (isinstance(block, list) and len(block) == 2 and all(map(_positive, block))):
        return None
    return (*shape[:-2], *(-(-n // b) for n, b in zip(shape[-2:], block, strict=False)))


def _narrow_weights(module: _Module) -> list[tuple[str, Tensor]]:
    """Stored weights below 16 bits. Fused experts have names of their own, such as `down_proj`."""
    return [
        (part, tensor)
        for part, tensor in module.parts.items()
        if (part == "weight" or part.endswith("_proj"))
        and tensor.dtype.startswith(("F8", "F4", "I8", "U8"))
    ]


def _fp8(module: _Module) -> None:
    for part, weight in _narrow_weights(module):
        exact = weight.dtype.startswith("F8")
        block = module.scheme.get("weight_block_size")
        scales: tuple[str, ...]
        scales = _SCALES if part == "weight" else (f"{part}_scale_inv", f"{part}_scale")
        if not block and part == "weight":
            scales = ("weight_scale", *scales)
        by_block = exact and scales[0] in module.parts
        module.require(*scales, shape=_blocks(weight.shape, block) if by_block else None)
        if module.scheme.get("activation_scheme") == "static" and part == "weight":
            module.require("input_scale", "activation_scale", "act_scale")
        module.unquantize(weight.shape if exact else None, part)


def _compressed(module: _Module) -> None:
    groups = list(_mapping(module.scheme.get("config_groups")).values())
    # With several groups, a layer's group depends on patterns and class names. Do not guess.
    group = _mapping(groups[0]) if len(groups) == 1 else {}
    weights, inputs = _mapping(group.get("weights")), _mapping(group.get("input_activations"))
    narrow = dict(_narrow_weights(module))
    for part in narrow.keys() - {"weight"}:
        module.unquantize(None, part)
    if "weight" in narrow:
        shape: Shape | None = narrow["weight"].shape
    elif module.parts.keys() & {"weight_packed", "weight_shape", "compressed"}:
        module.require("weight_packed", "compressed")
        shape = _unpacked(module, _positive(weights.get("num_bits")))
    else:
        return
    if weights or "compressed" not in module.parts:
        module.require("weight_scale", shape=_scale_shape(shape, weights))
    if weights.get("symmetric") is False:
        module.require("weight_zero_point")
    if weights.get("actorder") == "group":
        module.require("weight_g_idx")
    if weights.get("strategy") == "tensor_group":
        module.require("weight_global_scale")
    if inputs.get("dynamic") is False:
        module.require("input_scale")
    module.unquantize(shape)


def _unpacked(module: _Module, bits: int | None) -> Shape | None:
    packed = module.matrix("weight_packed")
    word = {"I32": 32, "U8": 8}.get(module.parts["weight_packed"].dtype) if packed else None
    dense = "marlin" not in str(module.scheme.get("format"))
    if packed and word == 32 and dense:
        module.require("weight_shape")
    if packed and word and bits and dense and word % bits == 0:
        return packed[0], packed[1] * word // bits
    return None


def _scale_shape(shape: Shape | None, weights: Settings) -> Shape | None:
    if shape is None or len(shape) != 2:
        return None
    block = {
        "channel": [1, shape[1]],
        "group": [1, weights.get("group_size")],
        "tensor_group": [1, weights.get("group_size")],
        "block": weights.get("block_structure"),
    }
    return _blocks(shape, block.get(str(weights.get("strategy"))))


def _bitsandbytes(module: _Module) -> None:
    weight = module.parts.get("weight")
    if weight is not None and weight.dtype == "I8":
        module.require("SCB")
        module.unquantize(weight.shape)
    elif module.parts.keys() & {"weight.absmax", "weight.quant_map"}:
        for part in ("weight", "weight.absmax", "weight.quant_map"):
            module.require(part)
        module.require(*(f"weight.quant_state.bitsandbytes__{kind}" for kind in ("nf4", "fp4")))
        module.unquantize(None)


def _mxfp4(module: _Module) -> None:
    for stem in {p[:-7] for p in module.parts if p.endswith(("_blocks", "_scales"))}:
        blocks = module.parts.get(f"{stem}_blocks")
        module.require(f"{stem}_blocks")
        module.require(f"{stem}_scales", shape=blocks.shape[:-1] if blocks else None)
        module.unquantize(None, stem)


def _other(module: _Module) -> None:
    """For an unknown method, assume only that a weight which is not a float is packed."""
    for part, tensor in list(module.parts.items()):
        stored = part in ("weight", "qweight", "weight_packed") or part.endswith("_proj")
        if stored and tensor.dtype not in _PLAIN_TYPES:
            module.unquantize(None, part if part.endswith("_proj") else "weight")


_METHODS: dict[str, Callable[[_Module], None]] = {
    "gptq": _gptq,
    "awq": _gptq,
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "compressed-tensors": _compressed,
    "bitsandbytes": _bitsandbytes,
    "mxfp4": _mxfp4,
}

"""A GGUF's hyperparameters, and the tensors that llama.cpp needs for the common architectures."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from fleetcheck.checks.lib.text import shortened

MAX_BLOCKS = 4096
_PRE_NORMS = ("attn_norm", "ffn_norm")
_POST_NORMS = ("post_attention_norm", "post_ffw_norm")
_HEAD_NORMS = ("attn_q_norm", "attn_k_norm")
# These have the same block, with gated or expert feed-forward layers. Only their norms differ.
KNOWN_ARCHITECTURES = {
    **dict.fromkeys(("llama", "mistral3", "granite", "smollm3", "gemma", "phi3"), _PRE_NORMS),
    **dict.fromkeys(("qwen2", "qwen2vl", "qwen2moe"), _PRE_NORMS),
    **dict.fromkeys(("qwen3", "qwen3vl", "qwen3moe"), _PRE_NORMS + _HEAD_NORMS),
    "gemma2": _PRE_NORMS + _POST_NORMS,
    "gemma3": _PRE_NORMS + _POST_NORMS + _HEAD_NORMS,
}

# Outermost first; None stands for any size.
Expected = tuple[int | None, ...]


@dataclass(frozen=True)
class Hyperparameters:
    metadata: Mapping[str, Any]

    @property
    def architecture(self) -> str:
        return shortened(self.metadata.get("general.architecture", "its architecture"), 80)

    def value(self, key: str) -> Any:
        return self.metadata.get(f"{self.architecture}.{key}")

    def number(self, key: str, block: int | None = None) -> int | None:
        """A whole number; some are given for each block."""
        value = self.value(key)
        if isinstance(value, list) and block is not None and block < len(value):
            value = value[block]
        return value if type(value) is int and value >= 0 else None

    def head_size(self, part: str, block: int) -> int | None:
        """The width of one attention head's `key` or `value`."""
        width, heads = self.number("embedding_length"), self.number("attention.head_count", block)
        return self.number(f"attention.{part}_length") or (
            width // heads if width and heads else None
        )

    def kv_heads(self, block: int) -> int | None:
        heads = self.number("attention.head_count_kv", block)
        return self.number("attention.head_count", block) if heads is None else heads

    @property
    def served_blocks(self) -> int:
        """Blocks for multi-token prediction come last, and may have been left out."""
        return (self.number("block_count") or 0) - (self.number("nextn_predict_layers") or 0)

    @property
    def is_for_ollama(self) -> bool:
        """Ollama's own engine keeps the vision tower in the same file, and has its own rules."""
        return self.value("vision.block_count") is not None

    @property
    def has_known_tensors(self) -> bool:
        return self.architecture in KNOWN_ARCHITECTURES and not self.is_for_ollama

    @property
    def is_draft(self) -> bool:
        """A model for speculative decoding may borrow its target's embedding and head."""
        named = self.architecture.startswith(("eagle", "dflash"))
        return named or any(".target_" in key for key in self.metadata)

    @property
    def blocks_differ(self) -> bool:
        """Whether the file says that its blocks differ in size or layout."""
        keys = ("attention.head_count", "attention.head_count_kv", "feed_forward_length")
        varied = any(isinstance(v, list) and v[1:] != v[:-1] for v in map(self.value, keys))
        return varied or bool(self.number("attention.shared_kv_layers"))


def needed_keys(model: Hyperparameters) -> Iterator[str]:
    """List the metadata that llama.cpp needs of a language model."""
    yield "general.architecture"
    if model.has_known_tensors:
        sizes = ("block_count", "embedding_length", "context_length")
        for key in (*sizes, "attention.layer_norm_rms_epsilon"):
            yield f"{model.architecture}.{key}"
        yield "tokenizer.ggml.model"
        if model.metadata.get("tokenizer.ggml.model") == "gpt2":
            yield "tokenizer.ggml.merges"


def needed_tensors(
    model: Hyperparameters, stored: Collection[str]
) -> Iterator[tuple[str, Expected]]:
    """List the tensors that a known architecture needs. `stored` decides between optional forms."""
    width = model.number("embedding_length")
    yield "token_embd.weight", (None, width)
    yield "output_norm.weight", (width,)
    if "output.weight" in stored or model.architecture == "qwen2moe":
        yield "output.weight", (None, width)
    for block in range(model.served_blocks):
        has = {p for p in ("attn_qkv", "ffn_gate_up_exps") if f"blk.{block}.{p}.weight" in stored}
        parts: dict[str, Expected] = {
            norm: (model.head_size("key", block) if norm in _HEAD_NORMS else width,)
            for norm in KNOWN_ARCHITECTURES[model.architecture]
        }
        parts |= _attention(model, block, fused="attn_qkv" in has)
        parts |= _feed_forward(model, block, fused="ffn_gate_up_exps" in has)
        for part, shape in parts.items():
            yield f"blk.{block}.{part}.weight", shape


def _times(left: int | None, right: int | None) -> int | None:
    return left * right if left and right else None


def _attention(model: Hyperparameters, block: int, fused: bool) -> dict[str, Expected]:
    width, heads = model.number("embedding_length"), model.number("attention.head_count", block)
    key, value = model.head_size("key", block), model.head_size("value", block)
    parts: dict[str, Expected] = {"attn_output": (width, _times(heads, value))}
    if fused:
        return parts | {"attn_qkv": (None, width)}
    return parts | {
        "attn_q": (_times(heads, key), width),
        "attn_k": (_times(model.kv_heads(block), key), width),
        "attn_v": (_times(model.kv_heads(block), value), width),
    }


def _feed_forward(model: Hyperparameters, block: int, fused: bool) -> dict[str, Expected]:
    width, inner = model.number("embedding_length"), model.number("feed_forward_length", block)
    if experts := model.number("expert_count"):
        inputs = ("gate_up",) if fused else ("gate", "up")
        shared: dict[str, Expected] = {
            "ffn_gate_inp_shexp": (width,),
            "ffn_gate_shexp": (None, width),
            "ffn_up_shexp": (None, width),
            "ffn_down_shexp": (width, None),
        }
        return {
            **(shared if model.architecture == "qwen2moe" else {}),
            "ffn_gate_inp": (experts, width),
            "ffn_down_exps": (experts, width, None),
            **{f"ffn_{part}_exps": (experts, None, width) for part in inputs},
        }
    if model.architecture == "phi3":
        return {"ffn_up": (_times(2, inner), width), "ffn_down": (width, inner)}
    return {"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}

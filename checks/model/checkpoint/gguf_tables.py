"""The tensors that llama.cpp needs for the common architectures."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from fleetcheck.checks.lib.formats.gguf_hyperparameters import Hyperparameters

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


def has_known_tensors(model: Hyperparameters) -> bool:
    return model.architecture in KNOWN_ARCHITECTURES and not model.is_for_ollama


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

"""Guesses a tensor's role from its name and shape. The role decides which values are normal."""

from __future__ import annotations

import re

from fleetcheck.checks.lib.formats.tensors import Tensor

# The first three match the last part of a name only: SAM's `mask_decoder` is a network.
_MASK = re.compile(r"(.*_)?(masks?|masked_bias|tril|triu)|mask_\d+")
_BOUND = re.compile(
    r"(.*_)?(min|max|(min|max)_val(ue)?s?|clip|clamp|bounds?|limits?|thresholds?|logits?_bias)"
    r"|(min|max|clip|clamp)_.*"
)
_LEARNED = re.compile(r".*(weight|scales?|scale_inv|absmax)")
_VOCABULARY = re.compile(
    r"(.*\.)?(embed_tokens|embed_in|embed_out|lm_head|wte|word_embeddings|tok_embeddings)\.weight"
    r"|(token_embd|output|shared)\.weight"
)
_TABLE = re.compile(r"emb|wpe|codebook|lm_head|predictions\.decoder")
_OUTPUT = re.compile(r"((o|out|down|c)_proj|attn_output|ffn_down)\.(q?weight|weight_packed)$")
# Training starts these at zero, so that a new branch changes nothing; some stay there.
_STARTS_AT_ZERO = re.compile(
    r"lora|adapter|controlnet|zero|bias|norm|modulation|emb|token|pos|cache|g_idx|router|mm_input"
    r"|(o|out|down|c|after|before)_proj|proj_out|to_out|conv_out|attn_output|ffn_down|\.gate\.",
    re.IGNORECASE,
)
_MX_SCALE = re.compile(r".*([._]scales|[._]weight_scale|\.weight_scale_inv)")


def _leaf(tensor: Tensor) -> str:
    return tensor.name.rpartition(".")[2].lower()


def is_mask(tensor: Tensor) -> bool:
    return tensor.dtype == "BOOL" or bool(_MASK.fullmatch(_leaf(tensor)))


def is_bound(tensor: Tensor) -> bool:
    """A clipping range or an observer's extreme, in which infinity means "none"."""
    return bool(_BOUND.fullmatch(_leaf(tensor)))


def is_bias(tensor: Tensor) -> bool:
    return "bias" in _leaf(tensor) and sum(size > 1 for size in tensor.shape) <= 1


def is_learned(tensor: Tensor) -> bool:
    return is_bias(tensor) or bool(_LEARNED.fullmatch(_leaf(tensor)))


def is_placeholder(tensor: Tensor) -> bool:
    """fairseq's ports save one uninitialized float, only to remember its device."""
    return _leaf(tensor) == "_float_tensor"


def is_vocabulary(tensor: Tensor) -> bool:
    return bool(_VOCABULARY.fullmatch(tensor.name))


def is_table(tensor: Tensor) -> bool:
    """Rows are looked up one by one, so unused rows may be zero."""
    return is_vocabulary(tensor) or bool(_TABLE.search(tensor.name))


def is_output_projection(tensor: Tensor) -> bool:
    """When it is all zeros, its layer does nothing."""
    return bool(_OUTPUT.search(tensor.name))


def may_be_all_zero(tensor: Tensor) -> bool:
    if is_vocabulary(tensor):
        return False
    is_matrix = sum(size > 1 for size in tensor.shape) > 1
    is_weight = is_learned(tensor) or _leaf(tensor).endswith(("_proj", "_blocks", "_packed"))
    return not (is_matrix and is_weight) or bool(_STARTS_AT_ZERO.search(tensor.name))


def float_type(tensor: Tensor) -> str:
    """The type to read it as. MXFP4 and MXFP8 checkpoints store their E8M0 scales as bytes."""
    is_scale = tensor.dtype == "U8" and _MX_SCALE.fullmatch(tensor.name)
    return "F8_E8M0" if is_scale else tensor.dtype

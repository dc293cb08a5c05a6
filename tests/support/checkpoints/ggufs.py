"""Tiny GGUF files, written by the gguf library."""

from __future__ import annotations

import itertools
import struct
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from tests.support.checkpoints.llama import (
    CONTEXT,
    FFN,
    HEAD_DIM,
    HEADS,
    HIDDEN,
    KV_HEADS,
    LAYERS,
    ROPE_BASE,
    SPECIAL_TOKENS,
    VOCAB,
    Floats,
    Weights,
    bpe_tables,
    noise,
)
from tests.support.checkpoints.trees import (
    Files,
)

GGUF_FILE = "model.gguf"
Quant = gguf.GGMLQuantizationType
GgufTensors = dict[str, tuple[NDArray[Any], Quant]]
Describe = Callable[[gguf.GGUFWriter], None]


def encode(values: Floats, kind: Quant) -> tuple[NDArray[Any], Quant]:
    """Convert floats to a GGUF storage type."""
    return gguf.quants.quantize(values, kind), kind


def gguf_tensors(weights: Weights, kinds: Iterable[Quant]) -> GgufTensors:
    """Convert the model to GGUF names; matrices take `kinds` in rotation."""
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, LAYERS)
    rotation = itertools.cycle(kinds)
    result: GgufTensors = {}
    for name, tensor in weights.items():
        values = tensor.float().numpy()
        if "q_proj" in name or "k_proj" in name:
            # GGUF keeps rotary pairs adjacent instead of half a head apart.
            halves = values.reshape(-1, 2, HEAD_DIM // 2, HIDDEN)
            values = halves.transpose(0, 2, 1, 3).reshape(values.shape)
        key = f"{name_map.get_name(name.removesuffix('.weight'))}.weight"
        result[key] = encode(values, next(rotation) if values.ndim > 1 else Quant.F32)
    return result


def describe_llama(writer: gguf.GGUFWriter, vocab: int = VOCAB) -> None:
    """Add the hyperparameters and tokenizer that llama.cpp needs."""
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(HIDDEN)
    writer.add_feed_forward_length(FFN)
    writer.add_block_count(LAYERS)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_rope_dimension_count(HEAD_DIM)
    writer.add_rope_freq_base(ROPE_BASE)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    tokens, merges = bpe_tables(vocab)
    control, normal = gguf.TokenType.CONTROL, gguf.TokenType.NORMAL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([control if t in SPECIAL_TOKENS else normal for t in tokens])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(1)


def gguf_files(
    tensors: GgufTensors,
    describe: Describe = describe_llama,
    arch: str = "llama",
    per_part: int = 0,
) -> Files:
    """Serialize GGUF; with `per_part`, split it behind a metadata-only first part."""
    with tempfile.TemporaryDirectory() as scratch:
        writer = gguf.GGUFWriter(
            Path(scratch, GGUF_FILE),
            arch,
            split_max_tensors=per_part,
            small_first_shard=per_part > 0,
        )
        describe(writer)
        for name, (array, kind) in tensors.items():
            writer.add_tensor(name, array, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return {p.name: p.read_bytes() for p in sorted(Path(scratch).iterdir())}


def video_gguf(patch_shape: Sequence[int] = (HIDDEN, 16, 1, 2, 2)) -> Files:
    """Build a diffusion GGUF whose 5-D kernel is stored as rows of 256 values."""
    kernel = "patch_embedding.weight"
    tensors = {kernel: encode(noise(kernel, 64, 256), Quant.F16)}
    for n, part in itertools.product(range(2), "qkvo"):
        name = f"blocks.{n}.self_attn.{part}"
        tensors[f"{name}.weight"] = encode(noise(name, HIDDEN, HIDDEN), Quant.Q5_1)
        tensors[f"{name}.bias"] = encode(noise(name, HIDDEN), Quant.F32)

    def describe(writer: gguf.GGUFWriter) -> None:
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        writer.add_array(f"comfy.gguf.orig_shape.{kernel}", list(patch_shape))

    return gguf_files(tensors, describe, "wan")


def after_string(data: bytes, text: str) -> int:
    """Find the position just past a length-prefixed GGUF string."""
    encoded = struct.pack("<Q", len(text)) + text.encode()
    return data.index(encoded) + len(encoded)


def with_block_field(tensors: GgufTensors, name: str, field: int, value: float) -> GgufTensors:
    """Set the `field`-th leading F16 of one quantized block inside a tensor."""
    array, kind = tensors[name]
    blocks = array.copy().reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])
    raw = np.frombuffer(struct.pack("<e", value), np.uint8)
    blocks[len(blocks) * 5 // 7, 2 * field : 2 * field + 2] = raw
    return tensors | {name: (blocks.reshape(array.shape), kind)}

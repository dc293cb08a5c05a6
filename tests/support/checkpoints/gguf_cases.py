"""Healthy and damaged GGUF files. The verdicts are model-labelled."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator

import gguf

from tests.support.checkpoints.ggufs import (
    GGUF_FILE,
    Quant,
    after_string,
    describe_llama,
    gguf_files,
    gguf_tensors,
    video_gguf,
    with_block_field,
)
from tests.support.checkpoints.llama import (
    VOCAB,
    llama_weights,
)
from tests.support.checkpoints.trees import (
    PAGE,
    Case,
    Depth,
    damaged,
    healthy,
    overwrite,
    with_hole,
    without,
)


def gguf_cases() -> Iterator[Case]:
    """Yield the healthy and the damaged GGUF files."""
    tensors = gguf_tensors(llama_weights(), [Quant.Q8_0, Quant.Q4_0])
    data = gguf_files(tensors)[GGUF_FILE]
    split = gguf_files(tensors, per_part=15)
    first, _, last = split

    def describe_aligned(writer: gguf.GGUFWriter) -> None:
        describe_llama(writer)
        writer.add_custom_alignment(PAGE)

    aligned = gguf_files(tensors, describe_aligned)
    yield healthy("gguf_plain", {GGUF_FILE: data}, "Q8_0, Q4_0 and F32.", GGUF_FILE)
    yield healthy("gguf_split", split, "Three parts; the first holds no tensors.", first)
    yield healthy(
        "gguf_page_alignment",
        aligned,
        "general.alignment is 4096, so zero padding separates tensors.",
        GGUF_FILE,
    )
    yield healthy(
        "gguf_diffusion_orig_shape",
        video_gguf(),
        "No tokenizer or block count, and a 5-D orig_shape over a 2-D tensor.",
        GGUF_FILE,
    )

    def single(name: str, content: bytes, names: str, why: str, depth: Depth = "headers") -> Case:
        return damaged(name, {GGUF_FILE: content}, names, why, depth, GGUF_FILE)

    yield single("gguf_truncated_data", data[:-1000], GGUF_FILE, "The last tensor is cut short.")
    yield single(
        "gguf_truncated_metadata",
        data[:3000],
        GGUF_FILE,
        "The file ends inside the token list.",
    )
    yield single(
        "gguf_html_page",
        b"<!doctype html><title>401</title><p>Sign in to download this model.</p>\n",
        GGUF_FILE,
        "A login page was saved under the model's name.",
    )
    # A value follows its key after a four-byte type tag.
    alignment_at = after_string(aligned[GGUF_FILE], "general.alignment") + 4
    yield single(
        "gguf_zero_alignment",
        overwrite(aligned[GGUF_FILE], alignment_at, bytes(4)),
        "alignment",
        "general.alignment is 0, so the data section has no defined start.",
    )
    victim = "blk.1.ffn_up.weight"
    # A matrix record holds its rank, two sizes and a type before the offset.
    offset_at = after_string(data, victim) + struct.calcsize("<IQQI")
    (offset,) = struct.unpack_from("<Q", data, offset_at)
    yield single(
        "gguf_overlapping_tensors",
        overwrite(data, offset_at, struct.pack("<Q", offset - PAGE)),
        victim,
        "A tensor starts inside its predecessor, though both lie within the file.",
    )
    yield single(
        "gguf_missing_tensor",
        gguf_files(without(tensors, victim))[GGUF_FILE],
        victim,
        "One block lacks a matrix that the architecture requires.",
    )
    yield single(
        "gguf_vocab_mismatch",
        gguf_files(tensors, lambda w: describe_llama(w, VOCAB + 4))[GGUF_FILE],
        "token_embd.weight",
        "The token list is longer than the embedding.",
    )
    yield single(
        "gguf_nan_block_scale",
        gguf_files(with_block_field(tensors, victim, 0, math.nan))[GGUF_FILE],
        victim,
        "One quantized block has a NaN scale.",
        "values",
    )
    yield single(
        "gguf_zero_hole",
        with_hole(data),
        GGUF_FILE,
        "Size and metadata are right; a third of the tensor data is zeros.",
        "values",
    )
    yield damaged(
        "gguf_split_part_missing",
        without(split, last),
        last,
        "The last of three parts is absent.",
        entry=first,
    )

"""Healthy and damaged safetensors checkpoints. The verdicts are model-labelled."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Iterator

import torch

from tests.support.checkpoints.diffusion import diffusers_pipeline
from tests.support.checkpoints.llama import (
    CONFIG,
    CONTEXT,
    EMBED,
    FFN,
    HEAD,
    HIDDEN,
    INDEX,
    LAYERS,
    SHARDS,
    TOKENIZER,
    VOCAB,
    checkpoint,
    llama_config,
    llama_weights,
    mistral_names,
    noise,
    pack,
    sharded,
    split_weights,
    tokenizer_files,
    with_value,
)
from tests.support.checkpoints.quantized import (
    FP8_CONFIG,
    GPTQ_CONFIG,
    GROUP,
    fp8_weights,
    gptq_weights,
)
from tests.support.checkpoints.trees import (
    PAGE,
    SNAPSHOT,
    Case,
    damaged,
    healthy,
    hub_cache,
    to_json,
    with_hole,
    without,
)


def healthy_safetensors() -> Iterator[Case]:
    """Yield folders that load although a strict checker might object."""
    weights = llama_weights()
    base = checkpoint(weights)
    yield healthy("st_plain", base, "Three BF16 shards with index and tokenizer.")
    yield healthy(
        "st_tied_embeddings",
        tokenizer_files()
        | {
            CONFIG: llama_config(tie_word_embeddings=True),
            "model.safetensors": pack(without(weights, HEAD)),
        },
        "One file, no index, and no lm_head because it is tied to the embedding.",
    )
    yield healthy(
        "st_hub_cache_symlinks",
        hub_cache(base),
        "Every file is a link to a blob outside the snapshot folder.",
        SNAPSHOT,
    )
    yield healthy(
        "st_consolidated_beside_shards",
        base | {"consolidated.safetensors": pack(mistral_names(weights))},
        "A second copy under other tensor names, which the index does not list.",
    )
    padding = torch.zeros(VOCAB, HIDDEN, dtype=torch.bfloat16)
    padded = weights | {n: torch.cat([weights[n], padding]) for n in (EMBED, HEAD)}
    yield healthy(
        "st_padded_vocab",
        checkpoint(padded, vocab_size=2 * VOCAB),
        "Embedding and head end in 256 KiB of zero rows that no token uses.",
    )
    index = json.loads(base[INDEX])
    index["metadata"]["total_size"] = sum(len(base[shard]) for shard in SHARDS)
    yield healthy(
        "st_total_size_counts_headers",
        base | {INDEX: to_json(index)},
        "total_size sums file sizes instead of tensor bytes; loaders do not mind.",
    )
    from_zero = [f"model-{n:05d}-of-00002.safetensors" for n in range(3)]
    yield healthy(
        "st_zero_based_shards",
        without(base, *SHARDS) | sharded(weights, from_zero),
        "Shards are numbered 0 to 2 'of 2', and the index lists all three.",
    )
    yield healthy(
        "st_fp8_blocks",
        checkpoint(fp8_weights(weights), quantization_config=FP8_CONFIG),
        "F8_E4M3 projections with F32 block scales beside BF16 embeddings.",
    )
    yield healthy(
        "st_gptq_int4",
        checkpoint(gptq_weights(weights), quantization_config=GPTQ_CONFIG, dtype="float16"),
        "Projections have packed qweight, qzeros, scales and g_idx but no .weight.",
    )
    mask = torch.full((CONTEXT, CONTEXT), -math.inf).triu(1)
    yield healthy(
        "st_neg_inf_mask_buffer",
        checkpoint(weights | {"model.causal_mask": mask}),
        "A saved attention mask holds -inf by design and is not a parameter.",
    )
    yield healthy(
        "st_diffusers_subfolders",
        diffusers_pipeline(),
        "No top-level config or tokenizer; weights are in unet/, with zero biases.",
    )


def broken_safetensors_files() -> Iterator[Case]:
    """Yield folders harmed in transfer or storage."""
    base = checkpoint(llama_weights())
    shard = SHARDS[1]
    data = base[shard]
    digest = hashlib.sha256(data).hexdigest()
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{digest}\nsize {len(data)}\n"
    replacements = {
        "st_truncated_shard": (data[:-1000], "The last 1000 bytes never arrived."),
        "st_empty_shard": (b"", "The shard was created but never written."),
        "st_lfs_pointer": (pointer.encode(), "A Git LFS pointer stands in for data."),
        "st_appended_bytes": (
            data + data[-PAGE:],
            "A resumed transfer wrote the final page twice.",
        ),
        "st_all_zero_shard": (
            bytes(len(data)),
            "The shard has its full length but only zeros, header included.",
        ),
    }
    for name, (content, why) in replacements.items():
        yield damaged(name, base | {shard: content}, shard, why)
    yield damaged("st_missing_shard", without(base, shard), shard, "An indexed shard is absent.")
    yield damaged(
        "st_dangling_symlink",
        without(hub_cache(base), "blobs/" + digest),
        shard,
        "The snapshot still lists the shard, but its blob was removed.",
        entry=SNAPSHOT,
    )
    yield damaged(
        "st_truncated_index",
        base | {INDEX: base[INDEX][:900]},
        INDEX,
        "The index stops in the middle of its JSON.",
    )
    yield damaged(
        "st_tokenizer_missing",
        without(base, TOKENIZER),
        TOKENIZER,
        "tokenizer_config.json is there, but no file holds a vocabulary.",
    )
    yield damaged(
        "st_zero_hole",
        base | {shard: with_hole(data)},
        shard,
        "Size and header are right; a run of zeros crosses tensor boundaries.",
        "values",
    )


def broken_safetensors_models() -> Iterator[Case]:
    """Yield folders of well-formed files that do not make a working model."""
    weights = llama_weights()
    base = checkpoint(weights)
    parts = split_weights(weights)
    victim = "model.layers.1.mlp.up_proj.weight"
    yield damaged(
        "st_indexed_tensor_absent",
        base | {SHARDS[1]: pack(without(parts[1], victim))},
        victim,
        "The index promises a required tensor that no shard holds.",
    )
    stale = torch.from_numpy(noise("stale", FFN, HIDDEN)).bfloat16()
    yield damaged(
        "st_stale_duplicate_tensor",
        base | {SHARDS[2]: pack(parts[2] | {victim: stale})},
        victim,
        "A later shard holds another version of a tensor, which overwrites it.",
    )
    wider = split_weights(llama_weights(ffn=FFN + GROUP))
    yield damaged(
        "st_shard_of_other_model",
        base | {SHARDS[1]: pack(wider[1])},
        "model.layers.1.mlp",
        "One shard has the right tensor names but comes from a wider model.",
    )
    yield damaged(
        "st_config_extra_layer",
        checkpoint(weights, num_hidden_layers=LAYERS + 1),
        f"layers.{LAYERS}",
        "The config asks for one more layer than index and shards hold.",
    )
    yield damaged(
        "st_config_vocab_mismatch",
        checkpoint(weights, vocab_size=VOCAB + 8),
        EMBED,
        "The config declares more vocabulary rows than the embedding has.",
    )
    yield damaged(
        "st_untied_head_missing",
        checkpoint(without(weights, HEAD)),
        HEAD,
        "Embeddings are not tied, yet no output head was saved.",
    )
    yield damaged(
        "st_ungathered_tensor",
        checkpoint(weights | {victim: torch.zeros(0, dtype=torch.bfloat16)}),
        victim,
        "A partitioned parameter was saved as its empty placeholder.",
    )
    yield damaged(
        "st_tokenizer_too_large",
        base | tokenizer_files(2 * VOCAB),
        TOKENIZER,
        "Ordinary text encodes to ids beyond the last embedding row.",
    )
    scale = victim + "_scale_inv"
    yield damaged(
        "st_fp8_scale_missing",
        checkpoint(without(fp8_weights(weights), scale), quantization_config=FP8_CONFIG),
        victim.removesuffix(".weight"),
        "One FP8 projection has no scale, in the shards or in the index.",
    )
    yield damaged(
        "st_nan_weight",
        checkpoint(with_value(weights, victim, math.nan)),
        victim,
        "A single BF16 weight is NaN.",
        "values",
    )
    half = llama_weights(torch.float16)
    yield damaged(
        "st_inf_weight",
        checkpoint(with_value(half, victim, math.inf), dtype="float16"),
        victim,
        "A single F16 weight overflowed to infinity.",
        "values",
    )

"""A tiny Llama as a transformers folder: weights, shards, config and tokenizer."""

from __future__ import annotations

import hashlib
import itertools
import json
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import save as serialize
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig

from tests.support.checkpoints.trees import (
    Files,
    to_json,
)

HIDDEN = 256
FFN = 512
LAYERS = 3
HEADS = 4
KV_HEADS = 2
HEAD_DIM = HIDDEN // HEADS
VOCAB = 512
CONTEXT = 128
ROPE_BASE = 500_000.0
SPECIAL_TOKENS = ("<s>", "</s>")
CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
TOKENIZER = "tokenizer.json"
EMBED = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
SHARDS = tuple(f"model-{n:05d}-of-00003.safetensors" for n in (1, 2, 3))
Floats = NDArray[np.float32]
Weights = dict[str, torch.Tensor]


def noise(name: str, *shape: int) -> Floats:
    """Draw small Gaussian weights, seeded by the tensor's name."""
    return _noise(name, shape).copy()


@lru_cache(maxsize=128)
def _noise(name: str, shape: tuple[int, ...]) -> Floats:
    seed = int.from_bytes(hashlib.sha256(name.encode()).digest()[:4], "little")
    return np.random.RandomState(seed).normal(0.0, 0.02, shape).astype(np.float32)


def bpe_tables(size: int) -> tuple[list[str], list[tuple[str, str]]]:
    """List tokens and merges: specials, the 256 bytes, then invented syllables."""
    syllables = list(itertools.product("bcdfghklmnprstvw", "aeiou"))
    words = ["".join(pair) for pair in syllables]
    candidates = itertools.chain(
        syllables,
        (("\u0120", word) for word in words),
        itertools.product(words, words),
    )
    tokens = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    merges = list(itertools.islice(candidates, size - len(tokens)))
    return tokens + [left + right for left, right in merges], merges


def tokenizer_files(size: int = VOCAB) -> Files:
    """Build a byte-level BPE tokenizer with exactly `size` entries."""
    tokens, merges = bpe_tables(size)
    tokenizer = Tokenizer(models.BPE({t: i for i, t in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": SPECIAL_TOKENS[0],
        "eos_token": SPECIAL_TOKENS[1],
        "model_max_length": CONTEXT,
    }
    return {
        TOKENIZER: tokenizer.to_str().encode(),
        "tokenizer_config.json": to_json(settings),
    }


def llama_config(**changes: object) -> bytes:
    """Render config.json for the base model, then apply `changes`."""
    return to_json(json.loads(_base_config()) | changes)


@lru_cache
def _base_config() -> str:
    settings: dict[str, Any] = {
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": VOCAB,
        "hidden_size": HIDDEN,
        "intermediate_size": FFN,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "max_position_embeddings": CONTEXT,
        "rope_theta": ROPE_BASE,
        "tie_word_embeddings": False,
        "bos_token_id": 0,
        "eos_token_id": 1,
        "dtype": "bfloat16",
    }
    return LlamaConfig(**settings).to_json_string()


def llama_weights(
    dtype: torch.dtype = torch.bfloat16, ffn: int = FFN, head_dim: int = HEAD_DIM
) -> Weights:
    """Draw every parameter of the model, in forward order."""
    layer = {
        "input_layernorm": (HIDDEN,),
        "self_attn.q_proj": (HEADS * head_dim, HIDDEN),
        "self_attn.k_proj": (KV_HEADS * head_dim, HIDDEN),
        "self_attn.v_proj": (KV_HEADS * head_dim, HIDDEN),
        "self_attn.o_proj": (HIDDEN, HEADS * head_dim),
        "post_attention_layernorm": (HIDDEN,),
        "mlp.gate_proj": (ffn, HIDDEN),
        "mlp.up_proj": (ffn, HIDDEN),
        "mlp.down_proj": (HIDDEN, ffn),
    }
    shapes: dict[str, tuple[int, ...]] = {EMBED: (VOCAB, HIDDEN)}
    for n, (part, dims) in itertools.product(range(LAYERS), layer.items()):
        shapes[f"model.layers.{n}.{part}.weight"] = dims
    shapes |= {"model.norm.weight": (HIDDEN,), HEAD: (VOCAB, HIDDEN)}
    return {
        name: torch.from_numpy(noise(name, *shape) + ("norm" in name)).to(dtype)
        for name, shape in shapes.items()
    }


def pack(weights: Weights) -> bytes:
    """Serialize one safetensors file."""
    return serialize(weights, metadata={"format": "pt"})


def split_weights(weights: Weights, count: int = len(SHARDS)) -> list[Weights]:
    """Split tensors into consecutive groups of about equal number."""
    items = list(weights.items())
    step = math.ceil(len(items) / count)
    return [dict(items[at : at + step]) for at in range(0, len(items), step)]


def sharded(weights: Weights, shards: Sequence[str] = SHARDS) -> Files:
    """Serialize shards and the index that describes them."""
    parts = dict(zip(shards, split_weights(weights, len(shards)), strict=True))
    index = {
        "metadata": {"total_size": sum(t.nbytes for t in weights.values())},
        "weight_map": {name: file for file, part in parts.items() for name in part},
    }
    return {file: pack(part) for file, part in parts.items()} | {INDEX: to_json(index)}


def checkpoint(weights: Weights, **config: object) -> Files:
    """Assemble a complete model folder."""
    return sharded(weights) | tokenizer_files() | {CONFIG: llama_config(**config)}


def with_value(weights: Weights, name: str, value: float) -> Weights:
    """Set a single element deep inside one tensor."""
    tensor = weights[name].clone()
    tensor.view(-1)[tensor.numel() * 5 // 7] = value
    return weights | {name: tensor}


def mistral_names(weights: Weights) -> Weights:
    """Rename tensors to the scheme used in consolidated.safetensors."""
    swaps = {
        "model.": "",
        "embed_tokens": "tok_embeddings",
        "lm_head": "output",
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "ffn_norm",
        "mlp.gate_proj": "feed_forward.w1",
        "mlp.down_proj": "feed_forward.w2",
        "mlp.up_proj": "feed_forward.w3",
    } | {f"self_attn.{x}_proj": f"attention.w{x}" for x in "qkvo"}
    result: Weights = {}
    for name, tensor in weights.items():
        renamed = name
        for old, new in swaps.items():
            renamed = renamed.replace(old, new)
        result[renamed] = tensor
    return result

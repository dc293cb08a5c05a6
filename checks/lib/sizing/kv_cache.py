"""How much key-value cache a model needs, from its config or its GGUF metadata."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from fleetcheck.checks.lib.formats.config import Settings
from fleetcheck.checks.lib.formats.gguf_hyperparameters import MAX_BLOCKS, Hyperparameters
from fleetcheck.checks.lib.formats.weight_sets import WeightSet
from fleetcheck.checks.lib.text import counted, some

_TEXT_CONFIGS = ("text_config", "llm_config", "language_config", "decoder")
_CONTEXTS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
# Besides `layer_types`, these keys say that only some layers of a hybrid use attention.
_HYBRID_KEYS = ("attn_layer_period", "attn_layer_indices", "full_attn_idxs", "linear_attn_config")
# llama.cpp's own defaults: every Nth block attends to the whole context.
_GGUF_WINDOW_PERIODS = {"gemma2": 2, "gpt-oss": 2, "cohere2": 4, "gemma3n": 5, "gemma3": 6}


class Layer(NamedTuple):
    heads: int
    # The elements that one head keeps for one token: its key and its value.
    width: int
    # The most tokens that it keeps, for a sliding window.
    window: int | None = None

    def tokens(self, context: int) -> int:
        return min(context, self.window or context)


@dataclass(frozen=True)
class KvCache:
    # Only the layers that keep keys and values.
    layers: list[Layer]
    max_context: int | None

    def elements(self, context: int) -> int:
        return sum(layer.heads * layer.width * layer.tokens(context) for layer in self.layers)

    def elements_per_gpu(self, context: int, gpus: int) -> int:
        """Tensor parallelism gives each GPU whole heads, and copies them if there are too few."""
        return sum(
            -(-layer.heads // gpus) * layer.width * layer.tokens(context) for layer in self.layers
        )

    def arithmetic(self, context: int) -> str:
        terms = [
            f"{counted(count, 'layer')} x {counted(layer.heads, 'KV head')} x {layer.width:,} "
            f"values x {counted(layer.tokens(context), 'token')}"
            for layer, count in Counter(self.layers).most_common()
        ]
        return terms[0] if len(terms) == 1 else f"({some(terms, 3, ' + ')})"


def _number(settings: Settings, *keys: str) -> int | None:
    values = (settings.get(key) for key in keys)
    return next((value for value in values if type(value) is int and 0 < value < 1 << 40), None)


def text_settings(settings: Settings) -> Settings:
    nested = (settings.get(key) for key in _TEXT_CONFIGS)
    return next((found for found in nested if isinstance(found, dict)), settings)


def relies_on_defaults(settings: Settings) -> bool:
    """Whether the cache's size depends on a default of the config's class."""
    text = text_settings(settings)
    windowed = _window(text) and "layer_types" not in text
    incomplete = text is not settings and not (
        _number(text, "num_key_value_heads") and _number(text, "num_hidden_layers")
    )
    return bool(windowed or incomplete)


def _window(text: Settings) -> int | None:
    return None if text.get("use_sliding_window") is False else _number(text, "sliding_window")


def from_settings(settings: Settings) -> KvCache | None:
    """None when the config does not say enough."""
    text = text_settings(settings)
    count = _number(text, "num_hidden_layers", "n_layer", "n_layers", "num_layers")
    layer = _full_layer(text)
    kinds = _layer_kinds(text, count) if count and count <= MAX_BLOCKS else None
    if layer is None or kinds is None:
        return None
    windows = {
        "full_attention": None,
        "attention": None,
        "hybrid": None,
        "sliding_attention": _window(text),
        "chunked_attention": _number(text, "attention_chunk_size"),
    }
    own = kinds[: len(kinds) - (_number(text, "num_kv_shared_layers") or 0)]
    stateful = ("linear", "mamba", "conv", "mlp", "moe", "recurrent")
    layers = [layer._replace(window=windows.get(k)) for k in own if not k.startswith(stateful)]
    return KvCache(layers, _number(text, *_CONTEXTS))


def _full_layer(text: Settings) -> Layer | None:
    if rank := _number(text, "kv_lora_rank"):
        # Latent attention keeps one compressed vector in place of all keys and values.
        return Layer(1, rank + (_number(text, "qk_rope_head_dim") or 0))
    heads = _number(text, "num_attention_heads", "n_head", "n_heads")
    width = _number(text, "hidden_size", "n_embd", "d_model")
    size = _number(text, "head_dim", "kv_channels") or (width // heads if width and heads else None)
    if not (heads and size):
        return None
    shared = _number(text, "num_key_value_heads", "num_kv_heads", "multi_query_group_num")
    if text.get("multi_query") and not text.get("new_decoder_architecture"):
        shared = 1
    return Layer(shared or heads, size + (_number(text, "v_head_dim") or size))


def _layer_kinds(text: Settings, count: int) -> list[str] | None:
    for key in ("layer_types", "layers_block_type"):
        if isinstance(text.get(key), list):
            return [str(kind) for kind in text[key][:count]]
    if isinstance(pattern := text.get("hybrid_override_pattern"), str):
        return ["attention" if letter == "*" else "mamba" for letter in pattern[:count]]
    if period := _number(text, "full_attention_interval"):
        return ["linear" if (n + 1) % period else "attention" for n in range(count)]
    if any(text.get(key) for key in (*_HYBRID_KEYS, "block_types", "block_configs")):
        return None
    return ["sliding_attention" if _window(text) else "full_attention"] * count


def from_gguf(weights: WeightSet) -> KvCache | None:
    """None for a file without a language model's hyperparameters."""
    model = Hyperparameters(weights.metadata)
    if not 0 < model.served_blocks <= MAX_BLOCKS or model.value("attention.head_count") is None:
        return None
    names = {tensor.name for tensor in weights.tensors}
    layers = [] if model.value("attention.causal") is False else list(_gguf_layers(model, names))
    return KvCache(layers, model.number("context_length"))


def _gguf_layers(model: Hyperparameters, names: set[str]) -> Iterator[Layer]:
    for block in range(model.served_blocks - (model.number("attention.shared_kv_layers") or 0)):
        heads = model.kv_heads(block)
        key, value = model.head_size("key", block), model.head_size("value", block)
        attends = f"blk.{block}.attn_output.weight" in names
        if not (heads and key and value and attends):
            continue
        # With latent attention, the value is a part of the key.
        latent = model.number("attention.key_length_mla")
        yield Layer(heads, key if latent else key + value, _gguf_window(model, block))


def _gguf_window(model: Hyperparameters, block: int) -> int | None:
    pattern: Any = model.value("attention.sliding_window_pattern")
    if isinstance(pattern, list):
        slides = block < len(pattern) and pattern[block]
    else:
        period = model.number("attention.sliding_window_pattern")
        period = period or _GGUF_WINDOW_PERIODS.get(model.architecture)
        slides = period and (block + 1) % period
    return model.number("attention.sliding_window") if slides else None

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from fleetcheck.checks.lib.sizing.kv_cache import Layer, from_settings

SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 4}
GROUPED = SIZES | {"num_key_value_heads": 2, "intermediate_size": 16}
TOKENS = 12


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("GPT2LMHeadModel", SIZES),
        ("FalconForCausalLM", SIZES | {"multi_query": True}),
        ("LlamaForCausalLM", GROUPED),
        ("Qwen2ForCausalLM", GROUPED | {"sliding_window": 4, "use_sliding_window": False}),
        ("Qwen3ForCausalLM", GROUPED | {"head_dim": 24}),
        ("MistralForCausalLM", GROUPED | {"sliding_window": 5}),
        ("Gemma2ForCausalLM", GROUPED | {"head_dim": 8, "sliding_window": 5}),
    ],
)
@pytest.mark.slow
def test_it_predicts_the_cache_that_transformers_really_keeps(name, settings):
    model_class = getattr(transformers, name)
    model = model_class(model_class.config_class(**settings)).eval()
    kept = model(torch.zeros(1, TOKENS, dtype=torch.long), use_cache=True).past_key_values
    # Between steps, a sliding layer drops the token that the next step's will replace.
    actual = sum(
        2 * layer.keys[:, :, 0].numel() * (layer.keys.shape[2] + layer.is_sliding)
        for layer in kept.layers
    )
    assert from_settings(model.config.to_dict()).elements(TOKENS) == actual


def test_latent_attention_keeps_one_vector_which_every_gpu_copies():
    cache = from_settings(transformers.DeepseekV3Config().to_dict())
    assert cache.layers == [Layer(1, 512 + 64)] * 61
    assert cache.elements_per_gpu(10, gpus=8) == cache.elements(10)


def test_only_a_hybrid_s_attention_layers_count():
    assert len(from_settings(transformers.Qwen3NextConfig().to_dict()).layers) == 48 // 4
    assert len(from_settings(GROUPED | {"hybrid_override_pattern": "M*-M"}).layers) == 1
    assert from_settings(GROUPED | {"attn_layer_period": 2}) is None


KEYS = [*GROUPED, "layer_types", "sliding_window", "text_config", "num_kv_shared_layers"]


@given(st.dictionaries(st.sampled_from(KEYS), st.sampled_from([0, -1, 7, 2**80, "x", [1], {}])))
def test_any_config_gives_a_size_or_none(changes):
    cache = from_settings(GROUPED | changes)
    assert cache is None or 0 <= cache.elements(1) <= cache.elements(1000)

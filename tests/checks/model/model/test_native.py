"""Mistral's own format, and gpt-oss's original one."""

from functools import cache

import pytest
import torch

from tests.support.checkpoints import llama
from tests.support.checkpoints.judging import check_model, edited, messages
from tests.support.checkpoints.trees import to_json, without

PARAMS = {
    "dim": llama.HIDDEN,
    "n_layers": llama.LAYERS,
    "hidden_dim": llama.FFN,
    "n_heads": llama.HEADS,
    "n_kv_heads": llama.KV_HEADS,
    "vocab_size": llama.VOCAB,
}
TEKKEN = "tekken.json"
VISION = {"hidden_size": 8, "patch_size": 2, "intermediate_size": 8, "num_hidden_layers": 1}
UP = "layers.1.feed_forward.w3"
GPT_OSS = {
    "num_hidden_layers": 1,
    "num_experts": 4,
    "experts_per_token": 2,
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 64,
    "head_dim": 8,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
}


@cache
def weights():
    return llama.mistral_names(llama.llama_weights())


def mistral(tensors=None, **changes):
    packed = llama.pack(tensors or weights())
    files = {"consolidated.safetensors": packed, "params.json": to_json(PARAMS | changes)}
    return files | tekken(llama.VOCAB)


def tekken(tokens):
    return {TEKKEN: to_json({"config": {"default_vocab_size": tokens}})}


def subjects(seen):
    return [finding.subject for finding in seen.findings]


def test_mistral_s_format_passes_whole(tmp_path):
    seen = check_model(tmp_path, mistral(), model_type="mistral")
    assert (seen.status, [part.subject for part in seen.not_checked]) == ("pass", ["tokenizer"])
    assert f"{len(weights())} tensors compared with params.json" in seen.summary
    assert check_model(tmp_path / "consolidated.safetensors").summary == seen.summary
    tied = mistral(without(weights(), "output.weight"), tied_embeddings=True)
    seen = check_model(tmp_path, tied | llama.tokenizer_files())
    assert (seen.findings, seen.facts["vocabulary"]) == ([], llama.VOCAB)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"n_layers": llama.LAYERS + 1}, f"layers.{llama.LAYERS}.*: this whole layer is absent"),
        ({"n_layers": llama.LAYERS - 1}, "params.json has fewer layers"),
        ({"hidden_dim": 64}, f"{UP}.weight: is [512, 256], but params.json gives it [64, 256]"),
        ({"moe": {"num_experts": 2}}, "layers.0.feed_forward.experts.1.w1.weight: is absent"),
        (
            {"vision_encoder": VISION | {"mm_projector_id": "patch_merge"}},
            "patch_merger.merging_layer.weight: is absent",
        ),
        ({"moe": {"num_experts": 2, "num_experts_per_tok": 3}}, "moe.num_experts_per_tok is 3"),
        ({"dim": "wide"}, "params.json: dim must be a whole number"),
        ({"n_layers": 10**9}, "n_layers must be a whole number up to 4,096"),
        ({"quantization": {"qformat_weight": "fp8_e4m3"}}, "but no tensor is quantized"),
    ],
)
def test_params_that_do_not_match_fail(tmp_path, changes, words):
    seen = check_model(tmp_path, mistral(**changes))
    assert (seen.status, words in messages(seen)) == ("fail", True)


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({}, "tekken.json: does not exist"),
        ({TEKKEN: b'{"config": {'}, "tekken.json: is not valid JSON"),
        (tekken(131_072), "has 131,072 tokens, but the embedding has 512 rows"),
        (llama.tokenizer_files() | {TEKKEN: b"{"}, "tekken.json: is not valid JSON"),
        (edited(llama.tokenizer_files(), llama.TOKENIZER, decoder=None), "loses spaces"),
        ({"tokenizer.model.v3": b""}, "tokenizer.model.v3: is empty"),
        ({"tokenizer.model.v3": b"\n\x0e\n\x05<unk>\x15\0\0\0\0\x18\x02"}, ""),
    ],
)
def test_mistral_s_format_needs_its_tokenizer(tmp_path, files, words):
    seen = check_model(tmp_path, without(mistral(), TEKKEN) | files)
    assert (seen.status, words in messages(seen)) == ("fail" if words else "pass", True)


def test_mistral_s_fp8_needs_its_scales(tmp_path):
    scales = {f"{UP}.qscale_weight": torch.ones(()), f"{UP}.qscale_act": torch.ones(())}
    stored = weights() | {f"{UP}.weight": weights()[f"{UP}.weight"].to(torch.float8_e4m3fn)}
    fp8 = {"quantization": {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}}
    assert check_model(tmp_path / "own", mistral(stored | scales, **fp8)).findings == []
    config = llama.checkpoint(llama.llama_weights(), quantization_config={"quant_method": "fp8"})
    beside = without(config, llama.INDEX, *llama.SHARDS) | mistral(stored | scales)
    assert check_model(tmp_path / "beside", beside).findings == []
    for gone in scales:
        seen = check_model(tmp_path / "own", mistral(stored | without(scales, gone), **fp8))
        assert UP in seen.finding("model.quantization").subject


def test_mistral_s_files_are_also_judged_beside_those_for_transformers(tmp_path):
    both = llama.checkpoint(llama.llama_weights()) | mistral(without(weights(), "norm.weight"))
    assert subjects(check_model(tmp_path / "both", both)) == ["norm.weight"]
    only = without(both, llama.INDEX, *llama.SHARDS) | mistral()
    seen = check_model(tmp_path / "only", only)
    assert (seen.findings, seen.not_checked) == ([], [])


def test_a_variant_without_a_table_says_that_its_tensors_were_not_judged(tmp_path):
    seen = check_model(tmp_path, mistral(model_type="mamba"))
    assert (seen.findings, seen.not_checked[0].subject) == ([], "tensors")


def gpt_oss_weights():
    floats = {"embedding.weight": (50, 32), "unembedding.weight": (50, 32), "norm.scale": (32,)}
    block = {"attn.qkv.weight": (80, 32), "attn.qkv.bias": (80,), "attn.sinks": (6,)}
    block |= {"attn.out.weight": (32, 48), "attn.out.bias": (32,), "attn.norm.scale": (32,)}
    block |= {"mlp.gate.weight": (4, 32), "mlp.gate.bias": (4,), "mlp.norm.scale": (32,)}
    block |= {"mlp.mlp1_bias": (4, 128), "mlp.mlp2_bias": (4, 32)}
    floats |= {f"block.0.{name}": shape for name, shape in block.items()}
    tensors = {name: torch.zeros(shape) for name, shape in floats.items()}
    for name, shape in {"mlp1": (4, 128, 1), "mlp2": (4, 32, 2)}.items():
        tensors[f"block.0.mlp.{name}_weight.scales"] = torch.zeros(shape, dtype=torch.uint8)
        tensors[f"block.0.mlp.{name}_weight.blocks"] = torch.zeros(*shape, 16, dtype=torch.uint8)
    return tensors


@pytest.mark.parametrize("prefix", ["", "original/"])
def test_gpt_oss_s_original_folder_needs_each_of_its_tensors(tmp_path, prefix):
    def judge(tensors, **changes):
        files = {
            "config.json": to_json(GPT_OSS | changes),
            "model.safetensors": llama.pack(tensors),
        }
        return check_model(tmp_path, {prefix + name: data for name, data in files.items()})

    tensors = gpt_oss_weights()
    assert judge(tensors).status == "pass"
    for gone in tensors:
        assert subjects(judge(without(tensors, gone))) == [gone]
    assert "mlp1_weight: unpacks to [4, 128, 32]" in messages(judge(tensors, num_experts=5))

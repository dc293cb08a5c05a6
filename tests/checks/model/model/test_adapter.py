import subprocess
import sys
from functools import cache

import pytest
import torch

from tests.support.checkpoints import quantized as q
from tests.support.checkpoints.ggufs import Quant, gguf_files, gguf_tensors
from tests.support.checkpoints.judging import check_model, edited, messages
from tests.support.checkpoints.llama import (
    CONFIG,
    FFN,
    HEAD,
    HIDDEN,
    LAYERS,
    VOCAB,
    llama_config,
    llama_weights,
    mistral_names,
    pack,
)
from tests.support.checkpoints.trees import to_json, without, write_tree

SETTINGS, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
UP = "model.layers.1.mlp.up_proj"
weights = cache(llama_weights)


def lora(module, outputs=FFN, inputs=HIDDEN, rank=4):
    return {
        f"base_model.model.{module}.lora_A.weight": torch.ones(rank, inputs),
        f"base_model.model.{module}.lora_B.weight": torch.ones(outputs, rank),
    }


def dora(module):
    return lora(module) | {f"base_model.model.{module}.lora_magnitude_vector": torch.ones(FFN)}


def embedding_lora(rows):
    return {
        "base_model.model.model.embed_tokens.lora_embedding_A": torch.ones(4, rows),
        "base_model.model.model.embed_tokens.lora_embedding_B": torch.ones(HIDDEN, 4),
    }


def adapter(tensors, **settings):
    settings = {"peft_type": "LORA", "r": 4, "base_model_name_or_path": "org/base"} | settings
    return {SETTINGS: to_json(settings), WEIGHTS: pack(tensors)}


def model(tensors, **config):
    return {CONFIG: llama_config(**config), "model.safetensors": pack(tensors)}


@cache
def llama():
    return model(weights())


@cache
def gguf_llama():
    return gguf_files(gguf_tensors(weights(), [Quant.Q8_0]))


def judge(tmp_path, files, base=None):
    folder = write_tree(tmp_path / "base", base or llama())
    return check_model(tmp_path / "adapter", files, base=folder)


def test_an_adapter_alone_needs_both_halves_at_its_rank(tmp_path):
    halves = lora(UP)
    alone = check_model(tmp_path, adapter(halves))
    assert (alone.status, alone.summary) == ("pass", "LORA adapter for org/base")
    assert "set `base`" in alone.not_checked[0].reason
    for half in halves:
        seen = check_model(tmp_path, adapter(without(halves, half)))
        assert seen.finding("model.missing_tensor").subject == half
    assert check_model(tmp_path, adapter(halves, r=8)).codes == ["model.wrong_shape"] * 2


@pytest.mark.parametrize(
    ("tensors", "settings", "words"),
    [
        (lora(UP, inputs=128), {}, "512 x 128, but in BASE it has 512 rows and 256 columns"),
        (lora(UP, outputs=HIDDEN, inputs=FFN), {}, "256 x 512"),
        (lora(f"model.layers.{LAYERS}.mlp.up_proj"), {}, "has only 3 layers"),
        (lora("model.layers.0.self_attn.qkv_proj"), {}, "has no such module"),
        (lora("transformer.h.0.attn.c_attn"), {}, "has no such module"),
        (lora("model.layers.0.mlp.experts.1.up_proj"), {}, "has no such module"),
        (embedding_lora(VOCAB + 2), {}, "514 x 256"),
        (lora(UP), {"rank_pattern": {"up_proj": 8}}, "gives it the rank 8"),
        (lora(UP, rank=8), {"rank_pattern": {"down_proj": 8}}, "gives it the rank 4"),
        (lora(UP, inputs=0), {}, "split over GPUs"),
        (lora(f"_orig_mod.{UP}"), {}, "still has '_orig_mod.'"),
        ({"score.weight": torch.ones(2, 2)}, {}, "holds no LoRA matrix"),
        (lora(UP), {"use_dora": True}, "lora_magnitude_vector: is missing"),
        (dora(UP), {}, "does not have use_dora"),
        (lora(UP), {"r": "4"}, "gives the rank '4'"),
        (lora(UP), {"rank_pattern": [4]}, "must map modules to ranks"),
        (lora(UP), {"target_modules": "(up"}, "is not a regular expression"),
    ],
)
def test_an_adapter_that_does_not_match_fails(tmp_path, tensors, settings, words):
    seen = judge(tmp_path, adapter(tensors, **settings))
    assert seen.status == "fail"
    assert words in messages(seen).replace(str(tmp_path / "base"), "BASE")
    assert all(f.path.startswith(str(tmp_path / "adapter/adapter_")) for f in seen.findings)


def renamed(prefix):
    return {prefix + name: tensor for name, tensor in weights().items()}


HEALTHY = {
    "ranks by pattern": lambda: (adapter(lora(UP, rank=8), rank_pattern={r"1\..*": 8}), None),
    "DoRA": lambda: (adapter(dora(UP), use_dora=True), None),
    "an embedding": lambda: (adapter(embedding_lora(VOCAB)), None),
    "a tied head": lambda: (adapter(lora("lm_head", VOCAB)), model(without(weights(), HEAD))),
    "a head for a task": lambda: (adapter(lora(UP) | {"score.weight": torch.ones(2, 9)}), None),
    "an unused target": lambda: (adapter(lora(UP), target_modules=["up_proj", "w1"]), None),
    "a text tower under its older name": lambda: (
        adapter(lora("model.language_model.layers.1.mlp.up_proj")),
        model(renamed("language_model.") | {f"vision_tower.{UP}.weight": torch.ones(8, 8)}),
    ),
    "GPT-2's transposed matrices": lambda: (
        adapter(lora("transformer.h.0.attn.c_attn", 24, 8)),
        model({"h.0.attn.c_attn.weight": torch.ones(8, 24)}),
    ),
}


@pytest.mark.parametrize("case", HEALTHY)
def test_unusual_adapters_pass(tmp_path, case):
    seen = judge(tmp_path, *HEALTHY[case]())
    assert (seen.findings, seen.not_checked) == ([], [])
    assert "1 module compared with it" in seen.summary


def stored(**parts):
    dtypes = {"scales": torch.half, "weight_scale": torch.half, "weight": torch.uint8}
    return model(
        {f"{UP}.{k}": torch.ones(v, dtype=dtypes.get(k, torch.int32)) for k, v in parts.items()}
    )


OTHER_FORMS = {
    "GPTQ": lambda: stored(qweight=(HIDDEN // 8, FFN), scales=(2, FFN), g_idx=(HIDDEN,)),
    "AWQ": lambda: stored(qweight=(HIDDEN, FFN // 8), scales=(2, FFN)),
    "compressed-tensors": lambda: stored(weight_packed=(FFN, HIDDEN // 8), weight_scale=(FFN, 2)),
    "NVFP4": lambda: stored(weight=(FFN, HIDDEN // 2), weight_scale=(FFN, 16)),
    "bitsandbytes": lambda: stored(weight=(FFN * HIDDEN // 2, 1)),
    "GGUF": gguf_llama,
    "only a config": lambda: {CONFIG: llama_config()},
    "Mistral's format": lambda: {
        "params.json": to_json({"dim": HIDDEN, "n_layers": LAYERS}),
        "consolidated.safetensors": pack(mistral_names(weights())),
    },
}


@pytest.mark.parametrize("form", OTHER_FORMS)
def test_a_base_in_another_form_still_shows_a_wrong_width(tmp_path, form):
    base = OTHER_FORMS[form]()
    right = judge(tmp_path, adapter(lora(UP)), base)
    assert right.findings == []
    assert bool(right.not_checked) == (form == "only a config")
    assert judge(tmp_path, adapter(lora(UP, inputs=128)), base).codes == ["model.wrong_base"]
    taller = judge(tmp_path, adapter(lora(UP, outputs=128)), base)
    assert taller.codes == ([] if form == "only a config" else ["model.wrong_base"])


def test_fused_experts_hold_a_rank_for_each_expert(tmp_path):
    experts = "model.layers.0.mlp.experts"
    base = model(weights() | {f"{experts}.0.down_proj.weight": torch.ones(HIDDEN, 8)})
    files = adapter(lora(experts, rank=16), target_parameters=["mlp.experts.down_proj"])
    seen = judge(tmp_path, files, base)
    assert (seen.findings, seen.not_checked[0].subject) == ([], experts)
    assert judge(tmp_path, edited(files, SETTINGS, r=3), base).status == "fail"


@pytest.mark.parametrize(
    ("outputs", "inputs", "experts", "words"),
    [
        (HIDDEN, 24, 4, ""),
        (48, HIDDEN, 4, ""),
        (HIDDEN, 48, 4, ""),
        (HIDDEN, 32, 4, "have other widths"),
        (128, 24, 4, "have other widths"),
        (HIDDEN, 24, 8, "has 4 experts"),
    ],
)
def test_fused_experts_are_held_against_the_config(tmp_path, outputs, inputs, experts, words):
    tensors = lora("model.layers.0.mlp.experts.base_layer", outputs, inputs, rank=4 * experts)
    base = {CONFIG: llama_config(num_experts=4, moe_intermediate_size=24)}
    seen = judge(tmp_path, adapter(tensors), base)
    assert (seen.codes, seen.not_checked) == (["model.wrong_base"] if words else [], [])
    assert words in messages(seen)


@pytest.mark.parametrize(
    ("arch", "target", "a", "b", "words"),
    [
        ("llama", "blk.1.ffn_up", (4, HIDDEN), (FFN, 4), ""),
        ("llama", "token_embd", (VOCAB, 4), (HIDDEN, 4), ""),
        ("qwen2", "blk.1.ffn_up", (4, HIDDEN), (FFN, 4), "for the architecture 'qwen2'"),
        ("llama", "blk.9.ffn_up", (4, HIDDEN), (FFN, 4), "has no such tensor"),
        ("llama", "blk.1.ffn_up", (4, 128), (FFN, 4), "is adapted as [512, 128]"),
        ("llama", "blk.1.ffn_up", (4, HIDDEN), None, "lora_b: is missing"),
    ],
)
def test_an_adapter_in_a_gguf_is_held_against_a_gguf(tmp_path, arch, target, a, b, words):
    def describe(writer):
        writer.add_type("adapter")
        writer.add_string("adapter.type", "lora")

    shapes = {f"{target}.weight.lora_a": a, f"{target}.weight.lora_b": b}
    tensors = {name: (torch.ones(s).numpy(), Quant.F32) for name, s in shapes.items() if s}
    seen = judge(tmp_path, gguf_files(tensors, describe, arch), gguf_llama())
    assert (seen.status, seen.not_checked) == ("fail" if words else "pass", [])
    assert words in messages(seen)


def test_what_only_some_servers_take_warns(tmp_path):
    whole = {"base_model.model.model.embed_tokens.base_layer.weight": torch.ones(514, HIDDEN)}
    resized = judge(tmp_path, adapter(embedding_lora(514) | whole))
    assert (resized.status, resized.codes) == ("warn", ["model.wrong_base"])
    named = {name.replace(".weight", ".default.weight"): t for name, t in lora(UP).items()}
    for files in (adapter(lora(UP), target_modules=["q_proj"]), adapter(named)):
        seen = judge(tmp_path, files)
        assert (seen.status, seen.codes) == ("warn", ["model.servers_differ"])


def test_a_name_that_transformers_may_give_on_load_is_no_failure(tmp_path):
    stored = ("encoder.layer.0.attention.query", "encoder.layer.0.mlp.fc1")
    base = model({f"{name}.weight": torch.ones(FFN, HIDDEN) for name in stored})
    renamed = lora("encoder.layer.0.attention.q_proj")
    assert judge(tmp_path, adapter(renamed), base).status == "warn"
    seen = judge(tmp_path, adapter(renamed | lora(stored[1])), base)
    assert (seen.status, len(seen.not_checked)) == ("pass", 1)


def test_one_finding_stands_for_all_layers(tmp_path):
    tensors = {}
    for layer in range(LAYERS):
        tensors |= lora(f"model.layers.{layer}.mlp.up_proj", inputs=8)
    assert "(2 other layers too)" in judge(tmp_path, adapter(tensors)).findings[0].message


def test_the_named_base_is_used_if_it_is_here_and_a_stated_one_must_be(tmp_path):
    base = write_tree(tmp_path / "base", llama())
    files = adapter(lora(UP, inputs=8), base_model_name_or_path=str(base))
    assert check_model(tmp_path / "adapter", files).codes == ["model.wrong_base"]
    absent = check_model(tmp_path / "adapter", base=tmp_path / "gone")
    assert absent.finding("checkpoint.missing").path == str(tmp_path / "gone")
    assert check_model(base, base=base).finding("checkpoint.missing").subject == SETTINGS


def test_the_comparison_imports_no_torch():
    code = "import sys, fleetcheck.checks.lib.adapters.comparison; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize(
    ("layout", "config"),
    [
        (q.packed_int4_layout, q.compressed_config("pack-quantized", num_bits=4)),
        (q.nvfp4_layout, q.compressed_config("nvfp4-pack-quantized", num_bits=4)),
        (q.modelopt_nvfp4_layout, q.modelopt_config("NVFP4")),
        (
            lambda outputs, inputs: (
                q.awq_layout(outputs, inputs) | {"qweight": ((inputs // 8, outputs), torch.int32)}
            ),
            q.GPTQ_CONFIG,
        ),
    ],
)
def test_packing_does_not_hide_the_inputs_of_a_down_projection(tmp_path, layout, config):
    base = model(q.stored_as(weights(), layout), quantization_config=config)
    down = "model.layers.1.mlp.down_proj"
    right = judge(tmp_path, adapter(lora(down, HIDDEN, FFN)), base)
    assert (right.findings, right.not_checked) == ([], [])
    wider = judge(tmp_path, adapter(lora(down, HIDDEN, 2 * FFN)), base)
    assert wider.finding("model.wrong_base").subject == down


@pytest.mark.parametrize(
    ("expert", "outputs", "words"),
    [(3, 24, ""), (3, 32, "have other widths"), (4, 24, "has only 4 experts")],
)
def test_single_experts_are_held_against_a_base_that_fuses_them(tmp_path, expert, outputs, words):
    bank = "model.layers.0.mlp.experts"
    fused = weights() | {f"{bank}.down_proj": torch.ones(4, HIDDEN, 24)}
    base = model(fused, num_experts=4, moe_intermediate_size=24)
    seen = judge(tmp_path, adapter(lora(f"{bank}.{expert}.up_proj", outputs)), base)
    assert (seen.status, words in messages(seen)) == ("fail" if words else "pass", True)

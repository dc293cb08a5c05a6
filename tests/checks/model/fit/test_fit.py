import re
from unittest import mock

import pytest

from fleetcheck.checks.lib.hardware import inventory
from fleetcheck.checks.lib.hardware.gpu import Gpu
from fleetcheck.checks.lib.hardware.inventory import Inventory
from fleetcheck.checks.model.fit import check as fit
from fleetcheck.checks.model.fit.check import Fit
from tests.support.checkpoints.ggufs import GGUF_FILE, Quant, gguf_files, gguf_tensors, video_gguf
from tests.support.checkpoints.llama import llama_weights
from tests.support.checkpoints.raw import write_sparse
from tests.support.checkpoints.trees import to_json, write_tree
from tests.support.needs import hub_model
from tests.support.observing import observe
from tests.support.sysfs import Tree

GIB = 1 << 30
# Llama 3 70B: its cache takes 320 KiB a token.
LARGE = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 8192,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
}


@pytest.fixture
def judge(tmp_path, monkeypatch):
    """Judge a model on GPUs of these sizes in GiB. By default it has 130 GiB of weights."""

    def run(*sizes, path=tmp_path, config=LARGE, dtype="BF16", **options):
        gpus = [
            Gpu(index=n, vendor="nvidia", name="GPU", memory_bytes=size and int(size * GIB))
            for n, size in enumerate(sizes)
        ]
        monkeypatch.setattr(fit, "read_inventory", lambda sysfs: Inventory(gpus))
        if path == tmp_path:
            write_tree(path, {"config.json": to_json(config)})
            write_sparse(path / "model.safetensors", {"w": (65, GIB)}, dtype)
        return observe(Fit(path=path, **options))

    return run


def test_the_arithmetic_is_shown(judge):
    seen = judge(96, 96, context=8192, concurrency=4)
    assert seen.status == "pass"
    assert seen.summary == (
        "weights 130 GiB + KV cache 10 GiB [80 layers x 8 KV heads x 256 values x 8,192 tokens "
        "x 4 sequences x 2 B] = 140 GiB, 73% of 2 x 96 GiB GPU memory"
    )
    assert (seen.value("kv_cache"), seen.value("share")) == (10 * GIB, 140 / 192)


def test_weights_that_exceed_the_memory_fail(judge):
    assert judge(96).finding("fit.too_large").severity == "fail"
    assert judge(96, 96, gpus=1, context=1).status == "fail"


def test_a_context_that_does_not_fit_fails_and_the_hint_s_does_fit(judge):
    finding = judge(80, 80, context=131_072).finding("fit.too_large")
    assert (finding.severity, "= 170 GiB, 106% of 2 x 80 GiB" in finding.message) == ("fail", True)
    longest = int(re.search(r"about ([\d,]+) fits", finding.hint)[1].replace(",", ""))
    assert judge(80, 80, context=longest).status == "pass"
    assert judge(80, 80, context=longest + 1).codes == ["fit.tight"]
    assert judge(80, 80, context=2 * longest, kv_dtype="fp8").status == "pass"


def test_the_model_s_longest_context_only_warns(judge):
    assert judge(80, 80).status == "warn"


def test_a_stated_utilization_is_a_limit(judge):
    assert judge(96, 96, context=1, utilization=0.6).status == "fail"
    assert judge(70, 70, context=1, utilization=0.95).status == "pass"


def test_an_equal_split_is_judged_on_the_smallest_gpu(judge):
    assert "a GPU holds 65 GiB of 24 GiB" in judge(141, 24, context=1).finding("fit.tight").message


def test_float32_weights_that_fit_at_16_bits_only_warn(judge):
    seen = judge(96, 96, context=1, dtype="F32")
    assert (seen.status, "16 bits" in seen.findings[0].hint) == ("warn", True)


def test_a_host_without_a_gpu_is_skipped_unless_gpus_are_asked_for(judge):
    seen = judge(context=8192)
    assert (seen.status, "needs weights 130 GiB + KV cache 2.5 GiB" in seen.summary) == (
        "skip",
        True,
    )
    assert judge(gpus=2).finding("fit.no_gpu").severity == "fail"


def test_what_cannot_be_worked_out_is_not_green(judge):
    assert judge(None).finding("fit.no_gpu").severity == "error"
    vague = {"architectures": ["NovelForCausalLM"]}
    assert judge(200, config=vague, context=8192).status == "error"
    assert judge(200, config=vague).not_checked[0].subject == "KV cache"


def test_an_encoder_keeps_no_cache(judge):
    seen = judge(200, config=LARGE | {"architectures": ["BertModel"]}, context=512)
    assert (seen.status, seen.value("kv_cache")) == ("pass", 0)


def test_an_abridged_config_is_filled_in_by_its_class(judge):
    text = {"model_type": "gemma3_text", "num_hidden_layers": 12, "sliding_window": 1024}
    gemma = {"architectures": ["Gemma3ForConditionalGeneration"], "model_type": "gemma3"}
    seen = judge(200, config=gemma | {"text_config": text}, context=8192)
    assert "(10 layers x 4 KV heads x 512 values x 1,024 tokens + 2 layers" in seen.summary


@pytest.mark.slow
def test_a_real_model(judge):
    seen = judge(8, path=hub_model())
    assert (seen.value("weights"), seen.value("kv_cache")) == (2 * 134_515_008, 180 << 20)


def test_a_gguf_is_sized_from_its_metadata_and_may_be_offloaded(judge, tmp_path):
    small, large = (gguf_files(gguf_tensors(llama_weights(), [q])) for q in (Quant.Q4_0, Quant.F16))
    folder = write_tree(tmp_path / "gguf", small | {"large.gguf": large[GGUF_FILE]})
    seen = judge(1, path=folder, context=100)
    assert seen.value("kv_cache") == 3 * 2 * 128 * 100 * 2
    assert seen.value("weights") < len(small[GGUF_FILE])
    assert GGUF_FILE in seen.not_checked[0].reason
    assert judge(0.0001, path=folder).status == "warn"
    assert judge(0.0001, path=folder, context=100).status == "fail"


def test_a_diffusion_model_has_weights_only_and_a_damaged_one_is_not_sized(judge, tmp_path):
    folder = write_tree(tmp_path / "video", video_gguf())
    seen = judge(8, path=folder, context=4096)
    assert (seen.status, "KV" in seen.summary) == ("pass", False)
    write_tree(folder, {GGUF_FILE: b""})
    assert judge(8, path=folder).codes == ["checkpoint.truncated"]


@pytest.mark.parametrize("options", [{"context": 0}, {"gpus": -1}, {"utilization": 90}])
def test_senseless_options_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Fit(path="m", **options)


def test_an_apu_s_gtt_counts(tmp_path):
    board = Tree(tmp_path / "root")
    board.bc250()
    write_sparse(tmp_path / "unet.safetensors", {"w": (3, GIB)})
    with mock.patch.object(inventory, "_add_nvidia", return_value=0):
        seen = observe(Fit(path=tmp_path / "unet.safetensors", sysfs=board.path))
    assert (seen.status, seen.summary) == ("pass", "weights 6 GiB, 81% of 1 x 7.4 GiB GPU memory")

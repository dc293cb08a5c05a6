import shutil
import time
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetcheck.checks.model._reading.pacing import Progress
from fleetcheck.checks.model.weights import scan as scanning
from fleetcheck.checks.model.weights.check import Weights
from fleetcheck.checks.observations import Step
from tests.support.needs import hub_model
from tests.support.observing import observe
from tests.support.raw_weights import (
    Quant,
    halve,
    patch,
    random_blocks,
    stored,
    trained,
    when_reached,
    write_gguf,
    write_safetensors,
)

UP = "model.layers.0.mlp.up_proj.weight"
HALF_NAN = b"\x00\x7e"


def scan(path, **options):
    return observe(Weights(path=path, **options))


def holding(value, *shape):
    values = trained(*shape)
    values.reshape(-1)[-1] = value
    return values


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(scanning, "CHUNK", 4096)


@pytest.mark.slow
def test_a_real_model_passes_until_a_part_is_zeroed(tmp_path):
    observed = scan(hub_model())
    assert (observed.status, observed.not_checked) == ("pass", [])
    assert observed.value("scanned") > 250e6

    copy = shutil.copyfile(hub_model() / "model.safetensors", tmp_path / "model.safetensors")
    patch(copy, 10 << 20, bytes(2 << 20))
    assert "model.embed_tokens.weight" in scan(copy).finding("weights.hole").message
    copy.unlink()


def test_every_bad_tensor_is_named_with_its_offset(file):
    write_safetensors(file, {"a.weight": holding(np.nan, 8, 8), UP: holding(-np.inf, 8, 8)})
    observed = scan(file)
    for code, name in (("weights.nan", "a.weight"), ("weights.infinity", UP)):
        finding = observed.finding(code)
        assert finding.subject == file.name
        assert finding.message.startswith(name)
        assert f"element 63 (file offset {stored(file, name).offset + 126})" in finding.message


@pytest.mark.parametrize(
    ("name", "values", "status"),
    [
        ("model.causal_mask", np.triu(np.full((8, 8), -np.inf), 1), "pass"),
        ("attn.masked_bias", np.array(-np.inf), "pass"),
        ("attn.bias", np.triu(np.full((8, 8), -np.inf), 1) + trained(8, 8), "pass"),
        ("suppressed", np.array([0.0] * 99 + [-np.inf]), "pass"),
        ("q_proj.input_max", np.array(np.inf), "pass"),
        ("observer.min_val", np.array([np.inf]), "pass"),
        ("embed_positions._float_tensor", np.array([np.nan]), "pass"),
        ("model.causal_mask", holding(np.nan, 8, 8), "fail"),
        ("mask_decoder.layers.0.weight", holding(-np.inf, 8, 8), "fail"),
        ("embeddings.mask_token", holding(np.inf, 1, 64), "fail"),
        ("q_proj.bias", np.array([0.0] * 99 + [-np.inf]), "fail"),
        ("experts.gate_up_proj", holding(-np.inf, 2, 8, 8), "fail"),
        ("q_proj.weight.absmax", holding(np.inf, 8), "fail"),
        ("q_proj.weight_scale_inv", np.array([[-np.inf]]), "fail"),
        ("experts.down_proj_scales", np.array([127, 255], "u1"), "fail"),
        ("experts.down_proj_blocks", np.array([127, 255], "u1"), "pass"),
        ("rotary", ("C64", np.array([1, complex(0, np.nan)], "c8")), "fail"),
    ],
)
def test_what_may_be_infinite(file, name, values, status):
    assert scan(write_safetensors(file, {name: values})).status == status


def test_empty_tensors_and_odd_offsets(file):
    tensors = {"flag": np.ones(3, bool), "none": np.zeros((0, 4)), UP: holding(np.nan, 9)}
    assert (
        "element 8" in scan(write_safetensors(file, tensors, 1001)).finding("weights.nan").message
    )
    assert scan(write_safetensors(file, {"none": np.zeros(0)})).status == "pass"


@pytest.mark.usefixtures("small_chunks")
@given(block=st.integers(0, 511), field=st.sampled_from([0, 2]))
@pytest.mark.slow
def test_a_bad_scale_is_counted_once_wherever_the_reads_end(tmp_path, block, field):
    path = write_gguf(tmp_path / "m.gguf", {"w": (Quant.Q5_K, random_blocks(Quant.Q5_K, 512, 256))})
    patch(path, stored(path, "w").offset + block * 176 + field, HALF_NAN)
    (finding,) = scan(path).findings
    assert f"1 block scale is NaN, at block {block} " in finding.message


@pytest.mark.usefixtures("small_chunks")
@given(before=st.integers(1, 4), dtype=st.sampled_from(["f2", "f4"]), at=st.integers(0, 32767))
def test_one_nan_is_found_among_chunks_that_are_skipped(file, before, dtype, at):
    values = np.full(32768, 0.125, dtype)
    values[at] = np.nan
    write_safetensors(file, {"flags": np.ones(before, bool), UP: values})
    assert f"1 value is NaN, at element {at:,} " in scan(file).finding("weights.nan").message


@pytest.mark.usefixtures("small_chunks")
def test_damage_that_spans_many_reads_is_one_finding(file):
    write_safetensors(file, {"a.weight": trained(256, 512), UP: np.full((256, 512), np.nan, "f2")})
    patch(file, 8192, bytes(40 * 4096))
    observed = scan(file)
    assert observed.finding("weights.hole").message.startswith("160 KiB")
    assert (
        "131,072 values are NaN, the first at element 0" in observed.finding("weights.nan").message
    )


def test_a_damaged_header_does_not_hide_the_other_shards(tmp_path):
    halve(write_safetensors(tmp_path / "model-00001-of-00002.safetensors", {"a": trained(999)}))
    write_safetensors(tmp_path / "model-00002-of-00002.safetensors", {UP: holding(np.nan, 9)})
    assert scan(tmp_path).codes == ["checkpoint.truncated", "weights.nan"]


def test_a_format_that_is_not_read_is_skipped_not_passed(tmp_path):
    import torch

    torch.save({"a": torch.ones(2)}, tmp_path / "pytorch_model.bin")
    assert scan(tmp_path).status == "skip"


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("steps_before", [0, 2], ids=["after its header is read", "mid-scan"])
def test_a_file_that_shrinks_is_a_finding(file, steps_before, monkeypatch):
    monkeypatch.setattr(Progress, "INTERVAL_SECONDS", 0)
    write_safetensors(file, {UP: trained(4096, 512)})
    observed = observe(when_reached(Weights(path=file), "scan", lambda: halve(file), steps_before))
    assert observed.status == "fail"
    assert "shrank" in observed.finding("checkpoint.changed").message


@pytest.mark.slow
def test_the_rate_is_held_and_progress_shows(file, small_chunks):
    write_safetensors(file, {UP: trained(128, 512)})
    started = time.monotonic()
    observed = scan(file, max_read_rate=128 * 1024 / 0.6)
    assert time.monotonic() - started >= 0.6
    shares = [s.progress for s in observed.observations if isinstance(s, Step) and "scan" in s.text]
    assert shares == sorted(shares)
    assert shares[0] == 0 < shares[-1]


def test_memory_does_not_grow_with_the_tensor(file, monkeypatch):
    monkeypatch.setattr(scanning, "CHUNK", 1 << 16)
    write_safetensors(file, {UP: np.full((4096, 4096), np.nan, "f2")})
    tracemalloc.start()
    try:
        assert scan(file).codes == ["weights.nan"]
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("suffix", ["gguf", "safetensors"])
@given(
    edits=st.lists(st.tuples(st.integers(0, 330), st.binary(min_size=1, max_size=2)), max_size=2),
    zeros=st.tuples(st.integers(300, 30_000), st.integers(0, 20_000)),
)
@pytest.mark.slow
def test_a_mutated_file_gives_a_verdict_and_no_exception(tmp_path, suffix, edits, zeros):
    tensors = {"a": trained(16, 256), "b": np.ones(3, "f4"), "c": trained(2, 4, 1024)}
    path = tmp_path / f"m.{suffix}"
    if suffix == "gguf":
        write_gguf(path, {**tensors, "q": (Quant.Q4_K, random_blocks(Quant.Q4_K, 64, 256))})
    else:
        write_safetensors(path, tensors)
    for offset, data in [*edits, (zeros[0], bytes(zeros[1]))]:
        patch(path, offset, data[: max(path.stat().st_size - offset, 0)])
    observed = scan(path)
    assert observed.findings or observed.summary

"""Holes against healthy zeros, through the whole check."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetcheck.checks.model.weights.check import Weights
from tests.support import llama_cpp
from tests.support.observing import observe
from tests.support.raw_weights import (
    Quant,
    bf16,
    patch,
    random_blocks,
    trained,
    write_gguf,
    write_safetensors,
)

PAGE = 4096
UP, EMBED, HEAD = "model.layers.0.mlp.up_proj.weight", "model.embed_tokens.weight", "lm_head.weight"
MATRIX = trained(256, 512)


def zeroed(values, *places):
    values = values.copy()
    for place in places:
        values[place] = 0
    return values


def sparse(values, share, seed=1):
    return np.where(np.random.default_rng(seed).random(values.shape) < share, 0, values)


def model(folder, tensors, data_start=None):
    return write_safetensors(folder / "model.safetensors", tensors, data_start)


def scan(path):
    return observe(Weights(path=path))


HEALTHY = {
    "padded vocabulary": lambda: {HEAD: zeroed(MATRIX, np.s_[100:])},
    "padded head before a padding token": lambda: {
        HEAD: zeroed(trained(64, 2048), np.s_[20:]),
        EMBED: zeroed(trained(64, 2048), 0),
    },
    "reserved tokens": lambda: {EMBED: zeroed(MATRIX, np.s_[100:140])},
    "pruned rows": lambda: {UP: zeroed(MATRIX, np.s_[8:13], np.s_[64:128], np.s_[201:230])},
    "pruned columns": lambda: {UP: zeroed(trained(16, 8192), np.s_[:, 2048:6144])},
    "padded both ways": lambda: {UP: zeroed(MATRIX, np.s_[200:], np.s_[:, 400:])},
    "sparse with dead rows": lambda: {UP: zeroed(sparse(MATRIX, 0.9), np.s_[9:30], np.s_[99:170])},
    "nearly empty": lambda: {UP: sparse(MATRIX, 0.9995)},
    "learned triangle": lambda: {"spatial.weight": np.tril(trained(32, 4096, dtype="f4"), 1000)},
    "GPT-2's mask": lambda: {"h.0.attn.bias": np.tril(np.ones((1, 1, 1200, 1200), "f4"))},
    "window mask": lambda: {"window": np.triu(np.tril(np.ones((64, 4096), "f2"), 300), 200)},
    "fused bias without keys": lambda: {"qkv.bias": zeroed(trained(6144), np.s_[2048:4096])},
    "padded bias": lambda: {"lm_head.bias": zeroed(trained(65536), np.s_[2048:])},
    "zero bias and norm": lambda: {"q.bias": np.zeros(8192), "norm.weight": np.zeros(8192)},
    "fresh adapter": lambda: {f"q.{n}.lora_B.weight": np.zeros((4096, 8)) for n in range(3)},
    "identity layer": lambda: {
        "mlp.down_proj.weight": np.zeros_like(MATRIX),
        "o_proj.weight": np.zeros_like(MATRIX),
    },
    "one group": lambda: {"q.g_idx": np.zeros(8192, "i4"), "q.qzeros": np.zeros((8, 512), "i4")},
    "sines then cosines": lambda: {
        "positions": np.vstack([np.repeat([0, 1], 2048).astype("f2"), trained(7, 4096)])
    },
    "token map": lambda: {"d2t": zeroed(np.arange(32000), np.s_[:9000])},
    "upcast values": lambda: {
        HEAD: zeroed(bf16(MATRIX)[1].astype("u4") << 16, np.s_[77:]).view("f4")
    },
    "added input channels": lambda: {"conv.weight": zeroed(trained(8, 512, 3, 3), np.s_[:, 200:])},
}


@pytest.mark.parametrize("data_start", [1000, PAGE], ids=["off the pages", "on the pages"])
@pytest.mark.parametrize("case", HEALTHY)
def test_healthy_zeros_pass(tmp_path, case, data_start):
    for after in ({}, {"last.weight": MATRIX}):
        path = model(tmp_path, {"first.weight": MATRIX, **HEALTHY[case](), **after}, data_start)
        assert scan(path).findings == []


@pytest.mark.parametrize(("case", "name"), [("pruned rows", UP), ("identity layer", "down_proj")])
def test_zeros_that_may_be_meant_are_reported_as_not_checked(tmp_path, case, name):
    (part,) = scan(model(tmp_path, HEALTHY[case]())).not_checked
    assert name in part.reason


DAMAGED_TENSORS = {
    "BF16": lambda: bf16(MATRIX),
    "F32": lambda: MATRIX.astype("f4"),
    "FP8": lambda: ("F8_E4M3", random_blocks(Quant.I8, 512, 512)),
    "GPTQ": lambda: random_blocks(Quant.I8, 256, 1024).view("i4"),
    "bitsandbytes": lambda: random_blocks(Quant.I8, 262144, 1),
    "half sparse": lambda: sparse(MATRIX, 0.5),
    "wide rows": lambda: trained(4, 32768),
    "one axis": lambda: trained(131072),
    "constant": lambda: np.full((256, 512), 0.02, "f2"),
}


@pytest.mark.parametrize("nbytes", [PAGE, 16 * PAGE])
@pytest.mark.parametrize("case", DAMAGED_TENSORS)
def test_a_hole_inside_one_tensor_is_named(tmp_path, case, nbytes):
    path = model(tmp_path, {UP: DAMAGED_TENSORS[case](), HEAD: MATRIX}, 1320)
    patch(path, 5 * PAGE, bytes(nbytes))

    finding = scan(path).finding("weights.hole")

    assert finding.subject == "model.safetensors"
    assert UP in finding.message
    assert HEAD not in finding.message
    assert "file offset 204" in finding.message


@pytest.mark.parametrize("name", [EMBED, HEAD, "q.lora_B.weight"])
def test_a_hole_is_found_where_zeros_could_be_healthy(tmp_path, name):
    path = model(tmp_path, {name: zeroed(MATRIX, np.s_[200:])}, 1320)
    patch(path, 40 * PAGE, bytes(path.stat().st_size - 40 * PAGE))
    assert "the end of the data" in scan(path).finding("weights.hole").message


def test_a_header_with_no_data_behind_it_fails(tmp_path):
    assert scan(model(tmp_path, {UP: np.zeros((64, 64))})).codes == ["weights.hole"]


def test_a_file_that_is_zero_from_a_tensor_onwards_fails(tmp_path):
    tensors = {"a.weight": MATRIX, "b.weight": np.zeros((64, 64)), "c.weight": np.zeros((64, 64))}
    assert scan(model(tmp_path, tensors)).codes == ["weights.hole"]


def test_a_hole_over_several_matrices_fails_though_it_starts_with_a_row(tmp_path):
    tensors = {"a.weight": zeroed(MATRIX, np.s_[99:]), "b.weight": np.zeros((64, 64))}
    tensors |= {"c.weight": np.zeros((64, 64)), "z.weight": MATRIX}
    assert scan(model(tmp_path, tensors, 1320)).codes == ["weights.hole"]


@pytest.mark.parametrize(("name", "status"), [(UP, "warn"), (EMBED, "fail")])
def test_one_matrix_of_zeros(tmp_path, name, status):
    observed = scan(model(tmp_path, {"a.weight": MATRIX, name: np.zeros((64, 64)), "z": MATRIX}))
    assert observed.status == status
    assert name in observed.finding("weights.zero_tensor").message


@pytest.mark.parametrize(
    ("columns", "code"), [(512, "weights.hole"), (2048, "weights.suspect_zeros")]
)
def test_zeros_that_fit_both_rows_and_pages(tmp_path, columns, code):
    path = model(tmp_path, {UP: trained(256, columns)}, PAGE)
    patch(path, 5 * PAGE, bytes(16 * PAGE))
    assert scan(path).codes == [code]


def test_many_holes_are_counted_rather_than_listed(tmp_path):
    path = model(tmp_path, {UP: MATRIX}, 1320)
    for page in range(2, 62, 2):
        patch(path, page * PAGE, bytes(PAGE))
    findings = scan(path).findings
    assert len(findings) == 21
    assert "30 holes" in findings[-1].message


@pytest.mark.parametrize("kind", [Quant.Q4_0, Quant.Q8_0, Quant.Q4_K, Quant.Q6_K, Quant.IQ4_XS])
@pytest.mark.parametrize("alignment", [32, PAGE])
def test_ggml_zero_rows_pass_and_a_hole_among_them_fails(tmp_path, kind, alignment):
    rows = llama_cpp.quantize(zeroed(trained(192, 512), np.s_[120:]), kind)
    tensors = {"token_embd.weight": (kind, rows), "output.weight": (kind, rows)}
    path = write_gguf(tmp_path / "model.gguf", tensors, alignment=alignment)
    assert scan(path).findings == []
    patch(path, 3 * PAGE, bytes(2 * PAGE))
    assert "token_embd.weight" in scan(path).finding("weights.hole").message


def test_rows_are_those_of_a_ggufs_original_shape(tmp_path):
    values = zeroed(trained(64, 320), np.s_[7:30]).reshape(-1, 256)
    path = write_gguf(tmp_path / "m.gguf", {"a.weight": values}, {"a.weight": (64, 320)})
    assert scan(path).findings == []


@given(page=st.integers(1, 180), pages=st.integers(1, 70), start=st.integers(50, 500))
@pytest.mark.slow
def test_any_unwritten_pages_are_noticed(tmp_path, page, pages, start):
    tensors = {"q.weight": MATRIX, "q.bias": np.zeros(256, "f2"), UP: MATRIX, "k.weight": MATRIX}
    path = model(tmp_path, tensors, 8 * start + 8)
    patch(path, page * PAGE, bytes(min(pages * PAGE, path.stat().st_size - page * PAGE)))
    assert scan(path).codes == ["weights.hole"]


@given(
    columns=st.integers(16, 3000),
    used=st.integers(1, 47),
    share=st.sampled_from([0, 0.5, 0.9]),
    start=st.integers(50, 600),
)
@pytest.mark.slow
def test_any_padded_vocabulary_passes(tmp_path, columns, used, share, start):
    table = zeroed(sparse(trained(48, columns), share), np.s_[used:])
    table[0, 0] = 1
    assert scan(model(tmp_path, {EMBED: table, HEAD: table}, 8 * start)).findings == []

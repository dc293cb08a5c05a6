"""Each scheme quantizes one matrix, in which the block around PRUNED is zero."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fleetcheck.checks.model._values.floats import LAYOUTS, to_floats
from fleetcheck.checks.model.weights.check import Weights
from fleetcheck.checks.model.weights.scales import bands
from fleetcheck.checks.model.weights.scales.pairs import GGML_LARGEST
from tests.support import llama_cpp
from tests.support.observing import observe
from tests.support.raw_weights import Quant, patch, stored, trained, write_gguf, write_safetensors

LAYER = "model.layers.0.mlp.up_proj."
ROWS, COLUMNS, GROUP = 192, 256, 64
LIVE, PRUNED = (181, 70), (5, 200)
ERASES, BLOWS_UP = "weights.scale_erases", "weights.scale_blows_up"
FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def fp8(values, dtype=torch.float8_e4m3fn):
    return torch.from_numpy(np.asarray(values, "f4")).to(dtype).view(torch.uint8).numpy()


def divided(values, height, width, largest):
    """Each block's scale, and the values divided by it."""
    starts = np.arange(0, ROWS, height), np.arange(0, COLUMNS, width)
    peaks = np.maximum.reduceat(np.maximum.reduceat(abs(values), starts[0], 0), starts[1], 1)
    spread = peaks.repeat(height, 0).repeat(width, 1)[:ROWS, :COLUMNS]
    return peaks / np.float32(largest), values / np.where(spread, spread, 1) * largest


def packed(codes, bits):
    stream = np.unpackbits(codes.astype("u1")[..., None], 2, bits, "little")
    return np.ascontiguousarray(np.packbits(stream.reshape(len(codes), -1), 1, "little"))


def fp4(values):
    return packed(abs(abs(values)[..., None] - FP4).argmin(2) + 8 * np.signbit(values), 4)


# Each returns the layer's tensors, the scale first, and the scale's index for a row and a column.


def fp8_scheme(name, height, width):
    def quantize(values):
        scale, codes = divided(values, height, width, 448)
        tensors = {name: scale, "weight": ("F8_E4M3", fp8(codes))}
        return tensors, lambda row, column: (row // height, column // width)

    return quantize


def nvfp4(weight, second):
    def quantize(values):
        scale, codes = divided(values, 1, 16, 6)
        factor = scale.max() / 448
        stored_factor = np.array(1 / factor if "global" in second else factor, "f4")
        tensors = {"weight_scale": ("F8_E4M3", fp8(scale / factor)), weight: fp4(codes)}
        return tensors | {second: stored_factor}, lambda row, column: (row, column // 16)

    return quantize


def mxfp4(values):
    scale, codes = divided(values, 1, 32, 6)
    exponents = np.where(scale, np.frexp(scale)[1] + 127, 0).astype("u1").reshape(2, ROWS // 2, -1)
    tensors = {"w_scales": exponents, "w_blocks": fp4(codes).reshape(*exponents.shape, 16)}
    return tensors, lambda row, column: (*divmod(row, ROWS // 2), column // 32)


def integers(values, bits):
    scale, codes = divided(values, 1, GROUP, 2 ** (bits - 1) - 1)
    return scale.astype("f2"), np.rint(codes) + 2 ** (bits - 1)


def compressed(values):
    scale, codes = integers(values, 4)
    tensors = {"weight_scale": scale, "weight_packed": packed(codes, 4).view("i4")}
    return tensors | {"weight_shape": np.array(values.shape)}, lambda r, c: (r, c // GROUP)


def gptq(bits):
    def quantize(values):
        scale, codes = integers(values, bits)
        order = np.random.default_rng(0).permutation(COLUMNS)
        tensors = {
            "scales": scale.T.copy(),
            "qweight": packed(codes[:, order], bits).view("i4").T,
            "qzeros": packed(np.full(scale.T.shape, 2 ** (bits - 1) - 1), bits).view("i4"),
            "g_idx": (order // GROUP).astype("i4"),
        }
        return tensors, lambda row, column: (column // GROUP, row)

    return quantize


def awq(values):
    scale, codes = integers(values, 4)
    mixed = codes.T.reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].reshape(COLUMNS, ROWS)
    zeros = packed(np.full(scale.T.shape, 8), 4).view("i4")
    tensors = {"scales": scale.T.copy(), "qweight": packed(mixed, 4).view("i4"), "qzeros": zeros}
    return tensors, lambda row, column: (column // GROUP, row)


def bnb4(values):
    scale, codes = divided(values, 1, GROUP, 1)
    nibbles = packed(np.rint(codes * 7) + 7, 4).reshape(-1, 1)
    tensors = {"weight.absmax": scale.reshape(-1), "weight": nibbles}
    return tensors, lambda row, column: (row * COLUMNS + column) // GROUP


def bnb8(values):
    scale, codes = divided(values, 1, COLUMNS, 1)
    return {"SCB": scale[:, 0], "weight": ("I8", (codes * 127).astype("i1"))}, lambda row, _: row


SCHEMES = {
    "fp8 by channel": (fp8_scheme("weight_scale", 1, COLUMNS), np.s_[5]),
    "fp8 by block": (fp8_scheme("weight_scale_inv", 128, 128), np.s_[:128, 128:]),
    "modelopt nvfp4": (nvfp4("weight", "weight_scale_2"), np.s_[5, 192:208]),
    "compressed nvfp4": (nvfp4("weight_packed", "weight_global_scale"), np.s_[5, 192:208]),
    "mxfp4": (mxfp4, np.s_[5, 192:224]),
    "compressed int4": (compressed, np.s_[5, 192:]),
    **{f"gptq {bits}": (gptq(bits), np.s_[5, 192:]) for bits in (3, 4, 8)},
    "awq": (awq, np.s_[5, 192:]),
    "bitsandbytes 4": (bnb4, np.s_[5, 192:]),
    "bitsandbytes 8": (bnb8, np.s_[5]),
}
PER_TENSOR = fp8_scheme("weight_scale", ROWS, COLUMNS)


def layer(scheme, change=lambda values: None):
    quantize, pruned = SCHEMES[scheme]
    values = trained(ROWS, COLUMNS, dtype="f4")
    values[pruned] = 0
    change(values)
    return quantize(values)


def scales_of(tensors):
    first = next(iter(tensors.values()))
    return first[1] if isinstance(first, tuple) else first


def scan(folder, tensors, prefix=LAYER):
    """The scale is alone in the first shard."""
    scale, *others = [(prefix + name, value) for name, value in tensors.items()]
    write_safetensors(folder / "model-00001-of-00002.safetensors", dict([scale]))
    write_safetensors(folder / "model-00002-of-00002.safetensors", dict(others))
    return observe(Weights(path=folder))


@pytest.fixture(autouse=True)
def small_bands(monkeypatch):
    monkeypatch.setattr(bands, "BAND_BYTES", 9000)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_scale_of_zero_fails_only_over_live_values(tmp_path, scheme):
    tensors, index = layer(scheme)
    scales = scales_of(tensors)
    assert scales[index(*PRUNED)] == 0
    healthy = scan(tmp_path, tensors)
    assert (healthy.findings, healthy.not_checked) == ([], [])

    scales[index(*LIVE)] = 0
    (finding,) = scan(tmp_path, tensors).findings
    element = np.arange(scales.size).reshape(scales.shape)[index(*LIVE)]
    assert (finding.code, finding.severity) == (ERASES, "fail")
    assert finding.path == str(tmp_path / "model-00001-of-00002.safetensors")
    assert finding.message.startswith(LAYER + next(iter(tensors)))
    assert f"at element {element:,} " in finding.message


@pytest.mark.parametrize("scheme", [name for name in SCHEMES if "nvfp4" not in name])
def test_a_huge_scale_fails_only_over_live_values(tmp_path, scheme):
    tensors, index = layer(scheme)
    huge = 150 if scheme == "mxfp4" else 60_000
    scales_of(tensors)[index(*PRUNED)] = huge
    assert scan(tmp_path, tensors).findings == []
    scales_of(tensors)[index(*LIVE)] = huge
    observed = scan(tmp_path, tensors)
    assert (observed.status, observed.codes) == ("fail", [BLOWS_UP])


@pytest.mark.parametrize("scheme", SCHEMES)
def test_outliers_and_dying_channels_are_healthy(tmp_path, scheme):
    def as_in_real_models(values):
        values[20, 3] = 60
        values[100:140] *= np.logspace(-1, -36, 40, dtype="f4")[:, None]

    assert scan(tmp_path, layer(scheme, as_in_real_models)[0]).findings == []


@pytest.mark.parametrize(
    ("change", "status", "code"),
    [
        (lambda scale: scale * 0, "fail", ERASES),
        (lambda scale: scale * 1e-25, "fail", ERASES),
        (lambda scale: 1 / scale, "fail", BLOWS_UP),
        (np.ones_like, "fail", BLOWS_UP),
        (lambda scale: scale * 1000, "warn", BLOWS_UP),
        (lambda scale: scale * np.nan, "fail", "weights.nan"),
    ],
)
@pytest.mark.parametrize("name", ["weight_scale", "weight_scale_2", "weight_global_scale"])
def test_a_wrong_scale_of_a_whole_tensor_is_named(tmp_path, name, change, status, code):
    scheme = PER_TENSOR if name == "weight_scale" else nvfp4("weight", name)
    tensors, _ = scheme(trained(ROWS, COLUMNS, dtype="f4"))
    with np.errstate(divide="ignore"):
        wrong = 1 / change(1 / tensors[name]) if "global" in name else change(tensors[name])
    observed = scan(tmp_path, tensors | {name: np.array(wrong, "f4")})
    assert observed.status == status
    assert LAYER + name in observed.findings[0].message
    assert observed.codes == (["weights.infinity"] if np.isinf(wrong) else [code])


def test_a_scale_of_one_over_small_codes_is_healthy(tmp_path):
    codes = "F8_E4M3", fp8(trained(ROWS, COLUMNS))
    assert scan(tmp_path, {"scale_weight": np.ones((), "f4"), "weight": codes}).findings == []


def test_each_fused_expert_has_its_own_scale(tmp_path):
    tensors, _ = PER_TENSOR(trained(ROWS, COLUMNS, dtype="f4"))
    codes = tensors["weight"][1].reshape(3, -1, COLUMNS)
    codes[0] = 0
    fused = {"down_proj_scale": np.array([0, 2e-4, 2e-4], "f4"), "down_proj": ("F8_E4M3", codes)}
    assert scan(tmp_path, fused, "mlp.experts.").findings == []
    fused["down_proj_scale"][2] = 0
    assert "erases 33% of" in scan(tmp_path, fused, "mlp.experts.").finding(ERASES).message


@pytest.mark.parametrize(
    ("name", "value", "codes"),
    [
        ("input_scale", 0.01, []),
        ("input_scale", 0, [BLOWS_UP]),
        ("input_scale", 1e30, [ERASES]),
        ("input_global_scale", 1e7, []),
        ("input_global_scale", 0, [BLOWS_UP]),
        ("k_scale", 0, [BLOWS_UP]),
        ("gate.input_scale", 0, []),
        ("layer_scale", 0, []),
    ],
)
def test_the_scales_of_activations(tmp_path, name, value, codes):
    tensors, _ = layer("fp8 by channel")
    assert scan(tmp_path, tensors | {name: np.array(value, "f4")}).codes == codes


@pytest.mark.parametrize("scheme", SCHEMES)
def test_padding_is_healthy(tmp_path, scheme):
    values = trained(ROWS, COLUMNS, dtype="f4")
    values[128:] = 0
    assert scan(tmp_path, SCHEMES[scheme][0](values)[0]).findings == []


def test_bytes_of_other_schemes_are_not_misread(tmp_path):
    ternary = packed(np.random.default_rng(0).integers(0, 3, (ROWS, COLUMNS)), 2)
    assert scan(tmp_path, {"weight_scale": np.array([2.3], "f4"), "weight": ternary}).findings == []
    tensors, _ = layer("modelopt nvfp4")
    assert scan(tmp_path, tensors | {"weight_scale": scales_of(tensors)}).findings == []


def test_bitsandbytes_scales_of_scales(tmp_path):
    codes = np.random.default_rng(0).integers(0, 256, 600, "u1")
    tensors = {"weight.nested_absmax": np.full(3, 0.02, "f4"), "weight.absmax": codes}
    assert scan(tmp_path, tensors).findings == []
    scales_of(tensors)[1] = 0
    assert scan(tmp_path, tensors).codes == [ERASES]


def test_an_unknown_layout_is_not_checked(tmp_path):
    tensors, _ = layer("awq")
    observed = scan(tmp_path, tensors | {"qweight": tensors["qweight"].T})
    assert observed.status == "pass"
    assert "layout is unknown" in observed.not_checked[0].reason


SHAPES = st.lists(st.sampled_from([0, 1, 2, 3, 8, 32]), max_size=3)
NAMES = [
    ("weight_scale", "weight", "weight_scale_2"),
    ("weight_scale", "weight_packed", "weight_shape", "weight_g_idx", "weight_global_scale"),
    ("scales", "qweight", "qzeros", "g_idx"),
    ("w_scales", "w_blocks"),
    ("weight.absmax", "weight", "weight.nested_absmax"),
]


@pytest.mark.slow
@given(names=st.sampled_from(NAMES), data=st.data())
def test_any_shapes_and_types_get_a_verdict(tmp_path, names, data):
    def drawn(name):
        types = ["f4", "u1"] if "scale" in name or "absmax" in name else ["i4", "u1"]
        values = np.random.default_rng(0).integers(0, 3, data.draw(SHAPES))
        return np.array(values, data.draw(st.sampled_from(types)))

    assert scan(tmp_path, {name: drawn(name) for name in names}).summary


@pytest.mark.parametrize(
    ("dtype", "torch_type"),
    [
        ("F8_E4M3", torch.float8_e4m3fn),
        ("F8_E5M2", torch.float8_e5m2),
        ("F8_E8M0", torch.float8_e8m0fnu),
        ("BF16", torch.bfloat16),
    ],
)
def test_values_are_decoded_as_torch_does(dtype, torch_type):
    width = LAYOUTS[dtype].stride
    raw = np.arange(1 << 8 * width).astype(f"u{width}").view("u1")
    expected = torch.from_numpy(raw).view(torch_type).float().abs().numpy()
    actual = to_floats(LAYOUTS[dtype].magnitudes(raw.data)[:, 0], dtype)
    np.testing.assert_array_equal(actual, expected)


def quantized_gguf(folder, name, values):
    blocks = llama_cpp.quantize(values, Quant[name])
    return write_gguf(folder / "m.gguf", {"w.weight": (Quant[name], blocks)})


def set_scale(path, block, value):
    tensor = stored(path, "w.weight")
    layout = LAYOUTS[tensor.dtype]
    patch(path, tensor.offset + block * layout.stride + layout.offset, value)


@pytest.mark.slow
# ggml takes seconds to prepare its tables for the smallest types.
@pytest.mark.parametrize("name", [name for name in GGML_LARGEST if name[:3] not in ("IQ1", "IQ2")])
def test_what_ggml_quantizes_passes_until_a_scale_is_changed(tmp_path, name):
    values = trained(8, 512, dtype="f4")
    values[0, :256], values[1], values[2] = 0, 0, values[2] * 1e-20
    path = quantized_gguf(tmp_path, name, values)
    assert observe(Weights(path=path)).findings == []
    last = stored(path, "w.weight").nbytes // LAYOUTS[name].stride - 1
    zero, huge = (b"\0", b"\xfe") if name == "MXFP4" else (b"\0\0", b"\xff\x7b")
    for value, code in ((zero, ERASES), (huge, BLOWS_UP)):
        set_scale(path, last, value)
        finding = observe(Weights(path=path)).finding(code)
        assert finding.severity == "fail"
        assert f"at block {last} " in finding.message


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Q4_1", "Q4_K"])
def test_a_huge_minimum_of_a_ggml_block_fails(tmp_path, name):
    path = quantized_gguf(tmp_path, name, trained(8, 512))
    patch(path, stored(path, "w.weight").offset + 2, b"\xff\xfb")
    assert observe(Weights(path=path)).finding(BLOWS_UP).severity == "fail"


@pytest.mark.slow
def test_ggml_s_scales_of_zero_are_not_judged_in_whole_rows_or_among_tiny_ones(tmp_path):
    values = trained(8, 512, dtype="f4")
    values[2] *= 1e-20
    observed = observe(Weights(path=quantized_gguf(tmp_path, "Q8_0", values)))
    assert "scales of zero cover 12% of w.weight" in observed.not_checked[0].reason
    values[3] *= np.logspace(-2, -8, 512)
    assert observe(Weights(path=quantized_gguf(tmp_path, "Q8_0", values))).findings == []

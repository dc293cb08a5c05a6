"""The kinds that read a model's data work through the real command."""

import pytest

from tests.support.cli import codes, run_local
from tests.support.raw_weights import Quant, random_blocks, trained, write_gguf, write_safetensors

pytestmark = pytest.mark.slow


def test_each_kind_finds_its_fault(tmp_path):
    file = write_safetensors(tmp_path / "model.safetensors", {"a": trained(8, 8) * float("nan")})
    (tmp_path / "SHA256SUMS").write_text(f"{'0' * 64}  {file.name}\n")
    ran = run_local(
        tmp_path,
        {"check": "weights", "path": str(file), "max_read_rate": "50MB/s"},
        {"check": "digest", "path": str(file), "manifest": "SHA256SUMS"},
        {"check": "disk", "path": str(file), "limits": {"read": {"min": "100TB/s"}}},
    )
    assert ran.code == 1
    assert codes(ran.result("weights")) == ["weights.nan"]
    assert codes(ran.result("digest")) == ["digest.mismatch"]
    assert {ran.result(name)["status"] for name in ("weights", "digest", "disk")} == {"fail"}


def test_a_gguf_loads(tmp_path):
    pytest.importorskip("numba")
    types = {"a": Quant.Q5_K, "b": Quant.Q5_K, "c": Quant.IQ4_NL}
    tensors = {name: (kind, random_blocks(kind, 8, 256) & 0x9F) for name, kind in types.items()}
    file = write_gguf(tmp_path / "model.gguf", tensors)
    ran = run_local(tmp_path, {"check": "gguf_load", "path": str(file), "device": "cpu"})
    assert ran.code == 0
    assert "3 tensors dequantized by gguf-py and numba" in ran.result()["summary"]

import json

from tests.support import llama_cpp
from tests.support.cli import fleetcheck
from tests.support.needs import shared
from tests.support.operations import needs_build_9222, write_llama


def ops(model, out, *flags):
    return fleetcheck("ops", model, "--out", out, "--llama-cpp", llama_cpp.prefix(), *flags)


def test_the_text_is_byte_for_byte_what_llama_cpp_exports(tmp_path):
    needs_build_9222()
    ran = ops(shared("ggml/tiny-Q5_K_S.gguf"), tmp_path / "ops.txt")
    expected = shared("ggml/tiny-Q5_K_S.b9222.ops.txt").read_bytes()
    assert (ran.code, ran.stderr) == (0, "")
    assert (tmp_path / "ops.txt").read_bytes() == expected
    assert ran.stdout.splitlines()[1:3] == [
        "prompt: 16 unique, 69 total, 24 skipped",
        "generation: 16 unique, 69 total, 24 skipped",
    ]


def test_a_json_target_has_names_and_the_sizes_asked_for(tmp_path):
    sizes = ("--context", 1024, "--ubatch", 64, "--parallel", 2)
    ran = ops(write_llama(tmp_path / "tiny.gguf"), tmp_path / "ops.json", *sizes)
    assert ran.code == 0, ran.stderr
    export = json.loads((tmp_path / "ops.json").read_text())
    assert export["settings"] == {"context": 1024, "ubatch": 64, "parallel": 2}
    norms = [entry["shape"] for entry in export["operations"] if entry["op"] == "RMS_NORM"]
    assert norms == [[256, 2, 1, 1], [256, 64, 1, 1]]


def test_stdout_carries_the_operations_and_nothing_else(tmp_path):
    ran = ops(write_llama(tmp_path / "tiny.gguf"), "-")
    assert all(line[0].isdigit() for line in ran.stdout.splitlines())
    assert f"wrote {len(ran.stdout.splitlines())} unique operations" in ran.stderr


def test_a_failed_export_names_its_cause_and_keeps_the_old_file(tmp_path):
    (tmp_path / "ops.txt").write_text("old")
    ran = ops(write_llama(tmp_path / "tiny.gguf"), tmp_path / "ops.txt", "--parallel", 100_000)
    assert (ran.code, (tmp_path / "ops.txt").read_text()) == (2, "old")
    assert "n_seq_max must be" in ran.stderr


def test_the_model_is_never_overwritten(tmp_path):
    model = write_llama(tmp_path / "tiny.gguf")
    ran = ops(model, model)
    assert (ran.code, model.read_bytes()[:4]) == (2, b"GGUF")

import pytest

from tests.benchmarks.harness import run_benchmark
from tests.support import llama_cpp


def test_a_benchmark_without_its_program_skips_with_the_reason_but_fails_in_ci(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("LLAMA_CPP_PREFIX", str(tmp_path))
    monkeypatch.delenv("CI", raising=False)
    run_benchmark(llama_cpp.prefix)
    assert "llama.cpp is not installed" in capsys.readouterr().out

    monkeypatch.setenv("CI", "1")
    with pytest.raises(SystemExit, match="is not installed"):
        run_benchmark(llama_cpp.prefix)

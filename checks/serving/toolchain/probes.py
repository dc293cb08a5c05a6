"""Small programs that each tool must compile. The output is never run."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

from fleetcheck.checks.serving.toolchain.tools import Tool, ToolError

# The half-precision header is the first to fail if a toolkit's parts have different versions.
_KERNEL = """
__global__ void scale(__half *values, float factor) {
    values[threadIdx.x] = __float2half(__half2float(values[threadIdx.x]) * factor);
}
"""
_CUDA = "#include <cuda_runtime.h>\n#include <cuda_fp16.h>\n" + _KERNEL
_HIP = "#include <hip/hip_runtime.h>\n#include <hip/hip_fp16.h>\n" + _KERNEL
_CXX = "#include <optional>\nstd::optional<int> *probe() { return new std::optional<int>(1); }\n"
_PYTHON = "#include <Python.h>\nPyObject *probe(void) { return PyLong_FromLong(1); }\n"
_NINJA = "rule write\n  command = echo built > $out\nbuild out: write\n"


def compile_kernel(compiler: Tool, arch: str | None, scratch: Path) -> None:
    """Compile a GPU kernel for `arch`, or for the compiler's default. Raises ToolError."""
    if compiler.name == "hipcc":
        target = [f"--offload-arch={arch}"] if arch else []
        _build(compiler, scratch, "probe.hip", _HIP, "--genco", *target, "probe.hip", "-o", "out")
        return
    target = [f"-arch={arch}"] if arch else []
    # As torch does; nvcc refuses a host compiler that is too new.
    host = ["-ccbin", os.environ["CC"]] if os.environ.get("CC") else []
    _build(compiler, scratch, "probe.cu", _CUDA, "-c", *target, *host, "probe.cu", "-o", "out")


def compile_library(cxx: Tool, standard: str, scratch: Path) -> None:
    flags = (f"-std={standard}", "-shared", "-fPIC")
    _build(cxx, scratch, "probe.cpp", _CXX, *flags, "probe.cpp", "-o", "out")


def compile_extension(cxx: Tool, headers: Tool, scratch: Path) -> None:
    _build(cxx, scratch, "probe.cpp", _PYTHON, f"-I{headers.path}", "-c", "probe.cpp", "-o", "out")


def run_ninja(ninja: Tool, scratch: Path) -> None:
    _build(ninja, scratch, "build.ninja", _NINJA)


def _build(tool: Tool, scratch: Path, name: str, source: str, *arguments: str) -> None:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    (folder / name).write_text(source)
    tool.run(*arguments, cwd=folder)
    if not (folder / "out").is_file() or not (folder / "out").stat().st_size:
        raise ToolError(f"{tool.path} reported success, but wrote nothing")

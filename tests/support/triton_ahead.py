"""Compiles the Triton kernels for GPUs that are not here: `python -m ... ARCH...` prints JSON.

It has a process of its own because Triton decides at import whether it compiles or interprets.
"""

import json
import sys

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from fleetcheck.checks.serving.kernels import triton_kernels
from fleetcheck.checks.serving.kernels.tuning import TILES

KERNELS = ("rms_norm", "quantized_matmul", "gate_up", "down", "add")


def target(arch):
    if arch.startswith("sm_"):
        return GPUTarget("cuda", int(arch[3:]), 32)
    return GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32)


def compile_kernel(name, arch, tile=0):
    kernel = getattr(triton_kernels, name)
    options = {key: value for key, value in TILES[name][tile].items() if key.startswith("num_")}
    blocks = {key: value for key, value in TILES[name][tile].items() if key not in options}
    constants = blocks or {"block": 2048}
    special = {"packed_ptr": "*u8", "epsilon": "fp32", **dict.fromkeys(constants, "constexpr")}
    signature = {
        argument: special.get(argument, "*fp16" if argument.endswith("_ptr") else "i32")
        for argument in kernel.arg_names
    }
    # As a launch does for aligned tensors and sizes; it decides how loads are pipelined.
    aligned = {
        (index,): [["tt.divisibility", 16]]
        for index, kind in enumerate(signature.values())
        if kind not in ("constexpr", "fp32")
    }
    source = ASTSource(kernel, signature, constants, aligned)
    compiled = triton.compile(source, target=target(arch), options=options)
    binary = compiled.asm["cubin" if arch.startswith("sm_") else "hsaco"]
    return {"elf": binary.startswith(b"\x7fELF"), "shared": compiled.metadata.shared}


if __name__ == "__main__":
    print(
        json.dumps(
            {arch: {name: compile_kernel(name, arch) for name in KERNELS} for arch in sys.argv[1:]}
        )
    )

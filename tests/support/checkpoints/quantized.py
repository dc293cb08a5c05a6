"""The tiny Llama's weights as quantizers store them."""

from __future__ import annotations

import re

import numpy as np
import torch

from tests.support.checkpoints.llama import (
    Weights,
)

GROUP = 128
FP8_CONFIG = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [GROUP, GROUP],
}
GPTQ_CONFIG = {
    "quant_method": "gptq",
    "bits": 4,
    "group_size": GROUP,
    "sym": True,
    "desc_act": False,
}


def fp8_weights(weights: Weights) -> Weights:
    """Store each projection as E4M3 with one scale per square block."""
    result: Weights = {}
    for name, tensor in weights.items():
        if "_proj" not in name:
            result[name] = tensor
            continue
        rows, columns = tensor.shape
        blocks = tensor.float().reshape(rows // GROUP, GROUP, columns // GROUP, GROUP)
        scale = blocks.abs().amax(dim=(1, 3), keepdim=True) / 448.0
        result[name] = (blocks / scale).reshape(rows, columns).to(torch.float8_e4m3fn)
        result[name + "_scale_inv"] = scale[:, 0, :, 0].contiguous()
    return result


def gptq_weights(weights: Weights) -> Weights:
    """Store each projection as symmetric 4-bit levels, eight to an int32."""
    result: Weights = {}
    shifts = np.arange(0, 32, 4, dtype=np.uint32)[None, :, None]
    for name, tensor in weights.items():
        if "_proj" not in name:
            result[name] = tensor.half()
            continue
        outputs, inputs = tensor.shape
        groups = tensor.float().numpy().T.reshape(-1, GROUP, outputs)
        scales = np.abs(groups).max(axis=1, keepdims=True) / 7
        levels = (np.rint(groups / scales) + 8).astype(np.uint32)
        words = np.bitwise_or.reduce(levels.reshape(-1, 8, outputs) << shifts, axis=1)
        parts = {
            "qweight": words.view(np.int32),
            # The format stores each zero point minus one, so 8 becomes 7.
            "qzeros": np.full((len(groups), outputs // 8), 0x77777777, np.int32),
            "scales": scales[:, 0].astype(np.float16),
            "g_idx": np.arange(inputs, dtype=np.int32) // GROUP,
        }
        for suffix, array in parts.items():
            key = name.removesuffix("weight") + suffix
            result[key] = torch.from_numpy(np.ascontiguousarray(array))
    return result


AWQ_CONFIG = {
    "quant_method": "awq",
    "bits": 4,
    "group_size": GROUP,
    "zero_point": True,
    "version": "gemm",
}
BNB_CONFIG = {"quant_method": "bitsandbytes", "load_in_4bit": True}


def compressed_config(form, inputs=None, **weights):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    settings = {"format": form, "config_groups": {"g": group}, "ignore": ["lm_head"]}
    return {"quant_method": "compressed-tensors", **settings}


def modelopt_config(algorithm, *excluded):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "exclude_modules": list(excluded)}


def stored_as(weights: Weights, layout, pattern="_proj") -> Weights:
    """Replace matching weights by zeros in the shapes and dtypes of `layout(outputs, inputs)`."""
    result = {name: tensor for name, tensor in weights.items() if not re.search(pattern, name)}
    for name in weights.keys() - result.keys():
        for part, (shape, dtype) in layout(*weights[name].shape).items():
            result[name.removesuffix("weight") + part] = torch.zeros(shape, dtype=dtype)
    return result


def awq_layout(outputs, inputs):
    return {
        "qweight": ((inputs, outputs // 8), torch.int32),
        "qzeros": ((inputs // GROUP, outputs // 8), torch.int32),
        "scales": ((inputs // GROUP, outputs), torch.float16),
    }


def packed_int4_layout(outputs, inputs):
    return {
        "weight_packed": ((outputs, inputs // 8), torch.int32),
        "weight_scale": ((outputs, inputs // GROUP), torch.bfloat16),
        "weight_shape": ((2,), torch.int64),
    }


def static_int8_layout(outputs, inputs):
    return {
        "weight": ((outputs, inputs), torch.int8),
        "weight_scale": ((outputs, 1), torch.bfloat16),
        "input_scale": ((1,), torch.bfloat16),
    }


def nvfp4_layout(outputs, inputs):
    return {
        "weight_packed": ((outputs, inputs // 2), torch.uint8),
        "weight_scale": ((outputs, inputs // 16), torch.float8_e4m3fn),
        "weight_global_scale": ((1,), torch.float32),
    }


def modelopt_nvfp4_layout(outputs, inputs):
    return {
        "weight": ((outputs, inputs // 2), torch.uint8),
        "weight_scale": ((outputs, inputs // 16), torch.float8_e4m3fn),
        "weight_scale_2": ((), torch.float32),
        "input_scale": ((), torch.float32),
    }


def fp8_rows_layout(outputs, inputs):
    return {
        "weight": ((outputs, inputs), torch.float8_e4m3fn),
        "weight_scale": ((outputs, 1), torch.float32),
    }


def nf4_layout(outputs, inputs):
    return {
        "weight": ((outputs * inputs // 2, 1), torch.uint8),
        "weight.absmax": ((outputs * inputs // 64,), torch.float32),
        "weight.quant_map": ((16,), torch.float32),
        "weight.quant_state.bitsandbytes__nf4": ((80,), torch.uint8),
    }

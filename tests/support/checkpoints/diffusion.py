"""A tiny diffusers pipeline."""

from __future__ import annotations

import torch

from tests.support.checkpoints.llama import (
    Weights,
    noise,
    pack,
)
from tests.support.checkpoints.trees import (
    Files,
    to_json,
)


def diffusers_pipeline() -> Files:
    """Assemble a one-level DDPM pipeline, whose weights sit in a subfolder."""
    width, time = 32, 128
    shapes: dict[str, tuple[int, ...]] = {
        "conv_in": (width, 3, 3, 3),
        "time_embedding.linear_1": (time, width),
        "time_embedding.linear_2": (time, time),
        "conv_norm_out": (width,),
        "conv_out": (3, width, 3, 3),
    }
    stages = (("down_blocks.0", 1, 1), ("mid_block", 2, 1), ("up_blocks.0", 2, 2))
    for stage, count, fan_in in stages:
        for n in range(count):
            block = f"{stage}.resnets.{n}"
            shapes[f"{block}.norm1"] = (width * fan_in,)
            shapes[f"{block}.conv1"] = (width, width * fan_in, 3, 3)
            shapes[f"{block}.time_emb_proj"] = (width, time)
            shapes[f"{block}.norm2"] = (width,)
            shapes[f"{block}.conv2"] = (width, width, 3, 3)
            if fan_in > 1:
                shapes[f"{block}.conv_shortcut"] = (width, width * fan_in, 1, 1)
    weights: Weights = {}
    for name, shape in shapes.items():
        values = noise(name, *shape) + ("norm" in name)
        weights[f"{name}.weight"] = torch.from_numpy(values)
        weights[f"{name}.bias"] = torch.zeros(shape[0])
    pipeline = {
        "_class_name": "DDPMPipeline",
        "_diffusers_version": "0.30.0",
        "scheduler": ["diffusers", "DDPMScheduler"],
        "unet": ["diffusers", "UNet2DModel"],
    }
    unet = {
        "_class_name": "UNet2DModel",
        "sample_size": 8,
        "block_out_channels": [width],
        "down_block_types": ["DownBlock2D"],
        "up_block_types": ["UpBlock2D"],
        "layers_per_block": 1,
        "add_attention": False,
    }
    return {
        "model_index.json": to_json(pipeline),
        "scheduler/scheduler_config.json": to_json({"_class_name": "DDPMScheduler"}),
        "unet/config.json": to_json(unet),
        "unet/diffusion_pytorch_model.safetensors": pack(weights),
    }

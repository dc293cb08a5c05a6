"""Models, files of operations and faulty kernels for the tests of `ops` and `graph_ops`."""

import json
import subprocess
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest

from fleetcheck.checks.serving.graph_ops.portable import read_portable, write_portable
from tests.support import llama_cpp
from tests.support.needs import ROOT, lacking, program

SAMPLES = ROOT / "tests" / "checks" / "serving" / "graph_ops" / "samples"
TINY = {"width": 256, "hidden": 512, "layers": 2, "heads": 4, "kv_heads": 2, "vocabulary": 256}


def _llama_tensors(width, hidden, layers, heads, kv_heads, vocabulary, experts=0):
    """Each name with its shape, outermost dimension first."""
    kv_width = width // heads * kv_heads
    stack, tag = ((experts,), "_exps") if experts else ((), "")
    block = {
        **dict.fromkeys(("attn_norm", "ffn_norm"), (width,)),
        **dict.fromkeys(("attn_q", "attn_output"), (width, width)),
        **dict.fromkeys(("attn_k", "attn_v"), (kv_width, width)),
        **dict.fromkeys((f"ffn_gate{tag}", f"ffn_up{tag}"), (*stack, hidden, width)),
        f"ffn_down{tag}": (*stack, width, hidden),
        **({"ffn_gate_inp": (experts, width)} if experts else {}),
    }
    return {
        **dict.fromkeys(("token_embd", "output"), (vocabulary, width)),
        "output_norm": (width,),
        **{f"blk.{n}.{name}": shape for n in range(layers) for name, shape in block.items()},
    }


def write_llama(path, *, context=256, tokenizer=False, architecture="llama", **sizes):
    """A Q5_K llama of any size. Its weights are a hole in the file, which reads as zeros."""
    sizes = {**TINY, **sizes}
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_context_length(context)
    writer.add_embedding_length(sizes["width"])
    writer.add_feed_forward_length(sizes["hidden"])
    writer.add_block_count(sizes["layers"])
    writer.add_head_count(sizes["heads"])
    writer.add_head_count_kv(sizes["kv_heads"])
    writer.add_layer_norm_rms_eps(1e-5)
    if "experts" in sizes:
        writer.add_expert_count(sizes["experts"])
        writer.add_expert_used_count(2)
    if tokenizer:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("llama-bpe")
        writer.add_token_list([f"token{n}" for n in range(sizes["vocabulary"])])
        writer.add_token_types([1] * sizes["vocabulary"])
        writer.add_token_merges([f"token {n}" for n in range(sizes["vocabulary"])])
    else:
        writer.add_tokenizer_model("none")
        writer.add_vocab_size(sizes["vocabulary"])
    total = 0
    for name, shape in _llama_tensors(**sizes).items():
        plain = len(shape) == 1 or name.endswith("_inp")
        kind = gguf.GGMLQuantizationType["F32" if plain else "Q6_K" if name == "output" else "Q5_K"]
        stored = gguf.quant_shape_to_byte_shape(shape, kind)
        nbytes = int(np.prod(stored))
        writer.add_tensor_info(f"{name}.weight", stored, np.dtype(np.uint8), nbytes, kind)
        total += gguf.GGUFWriter.ggml_pad(nbytes, 32)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with open(path, "ab") as file:
        file.truncate(gguf.GGUFWriter.ggml_pad(file.tell(), 32) + total)
    return path


def write_config(folder, model_type="llama", **settings):
    """A transformers folder that holds a tiny config and nothing else."""
    folder.mkdir(exist_ok=True)
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "vocab_size": 128,
        "max_position_embeddings": 64,
    }
    config = {"model_type": model_type, "dtype": "bfloat16", **sizes, **settings}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def sample(name):
    return read_portable((SAMPLES / name).read_text())


def write_operations(folder, export, operations):
    """A portable file like `export`, with these operations."""
    path = folder / "operations.json"
    path.write_text(write_portable(replace(export, operations=tuple(operations))))
    return path


def software_vulkan():
    """The variables that give ggml Mesa's software Vulkan driver as its one GPU."""
    if not (llama_cpp.prefix() / "lib" / "libggml-vulkan.so").exists():
        lacking("this llama.cpp has no Vulkan backend")
    driver = next(Path("/usr/share/vulkan/icd.d").glob("lvp_icd*.json"), None)
    if driver is None:
        lacking("the software Vulkan driver is not installed (Debian's mesa-vulkan-drivers)")
    return {"GGML_VK_VISIBLE_DEVICES": "0", "VK_ICD_FILENAMES": str(driver)}


def compile_faults(folder):
    """The library that, preloaded, breaks one of ggml's kernels in the way that FAULT names."""
    library = folder / "faulty_kernels.so"
    source = Path(__file__).with_name("faulty_kernels.c")
    subprocess.run([program("cc"), "-O2", "-shared", "-fPIC", "-o", library, source], check=True)
    return library


def needs_build_9222():
    if not any(llama_cpp.prefix().glob("conda-meta/llama.cpp-9222-*")):
        pytest.skip("the expected operations are those of llama.cpp build 9222")

"""Configs after well-known models, and a way to judge a command for one of them."""

from fleetcheck.checks.serving.launch.check import Launch
from fleetcheck.checks.serving.launch.machine import Assume
from tests.support.observing import observe

GIB = 1 << 30


def config(architecture, model_type, hidden, layers, heads, kv_heads, inner, context, **more):
    return {
        "architectures": [architecture],
        "model_type": model_type,
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": inner,
        "max_position_embeddings": context,
        "vocab_size": 32_000,
        "hidden_act": "silu",
        "torch_dtype": "bfloat16",
        **more,
    }


SMOL = config("LlamaForCausalLM", "llama", 576, 30, 9, 3, 1536, 8192)
LLAMA_70B = config("LlamaForCausalLM", "llama", 8192, 80, 64, 8, 28_672, 131_072)
QWEN_7B = config("Qwen2ForCausalLM", "qwen2", 3584, 28, 28, 4, 18_944, 32_768)
MISTRAL = config("MistralForCausalLM", "mistral", 4096, 32, 32, 8, 14_336, 32_768)
GEMMA_2 = config("Gemma2ForCausalLM", "gemma2", 2304, 26, 8, 4, 9216, 8192, head_dim=256)
QWEN_MOE = config("Qwen3MoeForCausalLM", "qwen3_moe", 2048, 48, 32, 4, 6144, 40_960) | {
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}
DEEPSEEK = config("DeepseekV2ForCausalLM", "deepseek_v2", 2048, 27, 16, 16, 10_240, 163_840) | {
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "n_routed_experts": 64,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1408,
    "first_k_dense_replace": 1,
}

BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True}


def quantized(settings, quantization):
    return settings | {"quantization_config": quantization}


def judge_assumed(command, **assumed):
    """By default for eight H100s and the version whose rules were read."""
    defaults = {"gpus": 8, "arch": "sm_90", "memory": 80 * GIB}
    return observe(Launch(command=command, assume=Assume(**defaults | assumed)))

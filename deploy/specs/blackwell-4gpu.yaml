# A server with four 96 GB Blackwell GPUs (RTX PRO 6000), about to serve a model with vLLM.
#
#   MODEL_PATH=/models/flash fleetcheck run deploy/specs/blackwell-4gpu.yaml --level standard
#
# Without --level, the deep checks run too: a minute of burn, and the network between the nodes.
# If vLLM has its own Python environment, add `python: /path/to/its/bin/python`.
version: 1
name: blackwell-4gpu

checks:
  - check: packages
    require:
      vllm: 0.28.0
      torch: 2.13.0+cu130
      transformers: 5.17.0
      accelerate: 1.15.0
      tokenizers: 0.23.2
      huggingface-hub: 1.33.0
      safetensors: 0.8.0
      flashinfer-python: 0.7.0
      nvidia-cutlass-dsl: 4.6.2
      triton: 3.7.1
  - check: imports
    names: ["flashinfer.fused_moe:B12xMoEWrapper"]
  - {check: paths, writable: [/cache], create: true}

  - {check: checkpoint, path: "${MODEL_PATH}", shards: 49}
  - check: model
    path: "${MODEL_PATH}"
    model_type: naive_n05_flash
    trust_remote_code: true  # runs the Python code that came with the checkpoint
    needs: [checkpoint]
  - check: fit
    path: "${MODEL_PATH}"
    gpus: 4             # as --tensor-parallel-size
    context: 128k       # as --max-model-len
    kv_dtype: auto      # as --kv-cache-dtype
    needs: [checkpoint]

  - {check: gpus, count: 4, arch: sm_120, min_memory: 90GiB}
  - {check: gpu_health}
  - {check: kernel_log}
  - {check: compute, count: 4, needs: [gpus]}

  # These have no minimum speed. GPUs of the same model are compared with each other.
  # To set a minimum, add `limits` based on a healthy node.
  - {check: gemm, needs: [compute]}
  - {check: memory, needs: [compute]}
  - {check: transfer, needs: [compute]}
  - {check: collective, needs: [compute]}
  - {check: burn, needs: [compute]}
  - {check: network, needs: [compute], allow_skip: true}  # a single server has no partner

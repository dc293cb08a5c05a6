# A BC-250 (an AMD board whose GPU shares the host's memory) that runs a Q5_K_S diffusion model
# in ComfyUI, through ComfyUI-GGUF.
#
#   MODEL_PATH=/models/flux1-dev-Q5_K_S.gguf COMFYUI_PATH=/opt/ComfyUI \
#     fleetcheck run deploy/specs/bc250-comfyui.yaml --level standard
#
# Without --level, a minute of burn runs too.
# If ComfyUI has its own Python environment, add `python: /path/to/its/bin/python`.
version: 1
name: bc250-comfyui

env:
  HSA_OVERRIDE_GFX_VERSION: 10.1.0  # torch has no gfx1013 kernels; use those of gfx1010
  HSA_ENABLE_SDMA: "0"  # with SDMA on, copies above 16 KiB never finish
  HIP_VISIBLE_DEVICES: "0"

checks:
  - {check: imports, names: [torch, gguf]}

  - {check: checkpoint, path: "${MODEL_PATH:-~/ComfyUI/models/unet/flux1-dev-Q5_K_S.gguf}"}
  - check: weights
    path: "${MODEL_PATH:-~/ComfyUI/models/unet/flux1-dev-Q5_K_S.gguf}"
    needs: [checkpoint]

  - {check: gpus, count: 1, arch: gfx1013}
  - {check: gpu_health}
  - {check: kernel_log}
  # With HSA_OVERRIDE_GFX_VERSION, a kernel can return zeros without an error.
  - {check: compute, count: 1, needs: [gpus], timeout: 2m}

  - check: gguf_load
    path: "${MODEL_PATH:-~/ComfyUI/models/unet/flux1-dev-Q5_K_S.gguf}"
    comfyui: "${COMFYUI_PATH:-~/ComfyUI}"
    needs: [checkpoint, compute]

  - {check: gemm, dtypes: [fp32, fp16], needs: [compute]}
  - {check: memory, needs: [compute]}
  - {check: transfer, needs: [compute]}
  - {check: burn, needs: [compute]}

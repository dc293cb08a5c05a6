# A first spec that passes on any machine with the model in its Hugging Face cache, GPU or not.
#   fleetcheck run deploy/specs/smollm2.yaml
version: 1
name: smollm2
checks:
  - check: packages
    require: {torch: ">=2.4", transformers: ">=4.45"}
  - check: paths
    writable: [/tmp]
    min_free: 100MiB
  - check: checkpoint
    path: &model "${MODEL_PATH:-HuggingFaceTB/SmolLM2-135M-Instruct}"
  - {check: model, path: *model, needs: [checkpoint]}
  - {check: weights, path: *model, needs: [checkpoint]}

# Does the serving stack compile, batch and tokenize this model correctly on every node?
#
#   MODEL_PATH=/models/llama fleetcheck run deploy/specs/serving-stack.yaml --level standard
#
# Without `--level`, each node also downloads the source of xerv-crayon (a tokenizer library),
# builds it and measures its speed.
version: 1
name: serving-stack
# python: /opt/vllm/bin/python        # the serving interpreter, if it is not Ray's
checks:
  - check: toolchain
    require: [cxx, python_headers]    # add nvcc and ninja if the server compiles CUDA at start-up

  - check: kernels
    needs: [toolchain]

  - check: checkpoint
    path: "${MODEL_PATH}"

  - check: tokenizer
    path: "${MODEL_PATH}"
    needs: [checkpoint]

  - check: batch_decode
    path: "${MODEL_PATH}"
    needs: [checkpoint]
    # limits:                         # without a limit, a low speed-up does not fail the check
    #   speedup: [{where: {batch: 8}, min: 2}]

  - check: build
    name: crayon
    source: xerv-crayon==5.7.16
    module: crayon
    require: [cpu]                    # on GPU nodes add cuda or rocm: pip succeeds without them
    needs: [toolchain]

  - check: tokenizer
    name: crayon_speed
    level: deep                       # the same level as the build that it needs
    python: built:crayon
    backend: crayon

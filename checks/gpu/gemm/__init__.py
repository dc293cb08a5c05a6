"""The `gemm` kind."""

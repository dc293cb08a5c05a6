"""Which tensors a model needs, from its config or its GGUF metadata."""

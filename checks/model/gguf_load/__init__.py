"""Turns the quantized blocks of a GGUF into floats: tuned kernels, gguf-py and ComfyUI-GGUF."""

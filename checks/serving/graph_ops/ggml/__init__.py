"""llama.cpp and ggml through ctypes: a GGUF model's operations, and their replay."""

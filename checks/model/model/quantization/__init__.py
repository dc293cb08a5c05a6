"""Holds quantized tensors against what their config promises."""

"""Reads the GPUs' presence, sensors and error counters, and judges them."""

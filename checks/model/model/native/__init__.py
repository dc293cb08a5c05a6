"""Formats that a model's maker defines, and that transformers does not load."""

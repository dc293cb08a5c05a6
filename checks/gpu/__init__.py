"""Kinds that check the GPUs."""

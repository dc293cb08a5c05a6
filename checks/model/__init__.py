"""Kinds that check a model's files."""

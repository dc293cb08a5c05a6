"""Kinds that check the node and its Python environment."""

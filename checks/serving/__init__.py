"""Kinds that check the software that will serve the model."""

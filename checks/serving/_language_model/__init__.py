"""Loads a language model through transformers and passes its cache along."""

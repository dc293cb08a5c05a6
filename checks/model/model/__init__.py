"""Compares a model's config, tensors and tokenizer, without loading weights."""

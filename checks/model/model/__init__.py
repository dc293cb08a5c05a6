"""Holds a model's config, tensors and tokenizer against each other, without loading weights."""

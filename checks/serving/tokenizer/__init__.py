"""Tokenizer libraries behind one interface, and the texts that test them."""

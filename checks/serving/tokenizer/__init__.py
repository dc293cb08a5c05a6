"""Tokenizer libraries behind one interface, and the texts that they are tried on."""

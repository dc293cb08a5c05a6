"""Readers for the operating system and the interpreter."""

"""Reads a spec, and reports every problem in it at once."""

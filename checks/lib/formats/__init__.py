"""Finds a model's files and reads their headers, using only the standard library."""

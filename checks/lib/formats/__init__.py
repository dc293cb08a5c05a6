"""Finds a model's files and reads their headers, with the standard library alone."""

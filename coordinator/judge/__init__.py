"""Turns observations into results and a verdict. It runs nothing and reads no files."""

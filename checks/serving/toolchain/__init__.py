"""Finds the tools that compile kernels on a node, and tries each on a small program."""

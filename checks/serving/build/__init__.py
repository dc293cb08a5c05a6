"""Builds a package in a temporary environment, and inspects the result."""

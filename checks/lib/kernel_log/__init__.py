"""Reads the kernel log, and the times of its lines."""

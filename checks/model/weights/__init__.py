"""Scans tensor data for NaN, infinity and zeroed holes, and tells them from healthy values."""

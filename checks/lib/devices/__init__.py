"""Choosing devices, timing work on them, and workloads whose answers are known."""

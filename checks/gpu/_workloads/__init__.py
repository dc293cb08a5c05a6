"""Verified workloads that several GPU kinds run: a matrix multiplication and an all-reduce."""

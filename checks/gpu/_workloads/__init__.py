"""Verified workloads that several GPU kinds run: a matrix product and an all-reduce."""

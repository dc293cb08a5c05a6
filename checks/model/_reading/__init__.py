"""Reads whole files quickly, with threads, a rate limit and progress."""

"""Reads whole files at speed: threads, rate limits, progress, SHA-256 and cold reads."""

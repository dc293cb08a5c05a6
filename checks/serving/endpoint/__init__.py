"""Probes a running, OpenAI-compatible server."""

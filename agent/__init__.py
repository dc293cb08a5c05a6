"""Runs one node's checks, each in a guarded child process, and streams events."""

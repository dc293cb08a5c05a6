"""Builds a package in a throw-away environment, and reads what came of it."""

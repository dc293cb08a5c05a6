"""Runs one audit: sends checks to the nodes and collects their results."""

"""Surveys a live fleet, and drafts a spec that describes it."""

"""The ways to reach nodes: this machine alone, or a Ray cluster."""

"""The `compute` kind."""

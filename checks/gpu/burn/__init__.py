"""The `burn` kind."""

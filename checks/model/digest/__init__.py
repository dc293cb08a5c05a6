"""The `digest` kind."""

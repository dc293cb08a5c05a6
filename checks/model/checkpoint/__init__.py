"""The `checkpoint` kind."""

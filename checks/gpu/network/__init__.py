"""The `network` kind."""

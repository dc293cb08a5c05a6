"""The `host` kind."""

"""The `disk` kind."""

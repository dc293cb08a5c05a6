"""The `launch` kind."""

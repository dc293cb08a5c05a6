"""The `packages` kind."""

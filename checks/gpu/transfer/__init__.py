"""The `transfer` kind."""

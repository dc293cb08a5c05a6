"""The `fit` kind."""

"""The `memory` kind."""

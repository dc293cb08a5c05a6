"""The `kernel_log` kind."""

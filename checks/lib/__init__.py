"""Code that the kinds of several subjects use."""

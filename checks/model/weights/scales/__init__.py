"""Finds the scales of a quantized model that erase or blow up the values under them."""

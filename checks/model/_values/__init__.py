"""Finds NaN and infinity in tensor data, and decides which of them are damage."""

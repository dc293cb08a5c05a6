"""Loads a language model and decodes with it, one sequence at a time and in batches."""

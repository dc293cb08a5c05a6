"""Judges PEFT adapters from headers and settings alone, without torch."""

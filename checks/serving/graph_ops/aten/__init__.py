"""torch's operations: traced from a transformers config, and replayed on a device."""

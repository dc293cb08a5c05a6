"""Every output is a function of the report alone."""

"""Pure judgement: observations in, report out."""

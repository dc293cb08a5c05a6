"""The report: its types and finding codes, loading it, and writing it as text."""

"""The report: its types, how it is loaded, and how it reads as text."""

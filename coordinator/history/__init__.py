"""What happened on each node over time, kept in SQLite."""

"""What each server refuses, or does worse. A rule takes a Situation and yields observations."""

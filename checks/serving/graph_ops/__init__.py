"""A model's operations, whatever library computes them: their files, replay and verdicts."""

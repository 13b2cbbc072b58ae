"""Checkpoints at the cost of the changed rows."""

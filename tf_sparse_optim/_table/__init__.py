"""`Table`, which owns a variable's rows, and what subscribes to it."""

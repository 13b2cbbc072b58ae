"""A map from keys to the rows of a table. Its native twin is in `custom_ops/keys/`."""

"""Training on the chip."""

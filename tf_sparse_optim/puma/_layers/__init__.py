"""Keras layers whose products run on the hardware."""

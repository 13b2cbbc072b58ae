"""The analog tile: one conductance pair a weight."""

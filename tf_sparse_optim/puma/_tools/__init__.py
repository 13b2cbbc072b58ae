"""Tools over whole models."""

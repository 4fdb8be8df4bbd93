"""Gradient exchange and the sharded update."""

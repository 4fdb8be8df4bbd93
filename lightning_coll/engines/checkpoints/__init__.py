"""Durable, verified checkpoint files."""

"""Typed collectives and named groups."""

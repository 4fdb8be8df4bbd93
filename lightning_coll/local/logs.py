"""Rank-aware logging on top of the standard library."""

import logging


def get_logger(name: str = "lightning_coll") -> logging.Logger:
    """Return a standard logger."""
    return logging.getLogger(name)

"""Signals become an agreed stop."""

from lightning_coll.strategy.parts.part import Part


class Preemption(Part):
    """Signals become an agreed stop."""

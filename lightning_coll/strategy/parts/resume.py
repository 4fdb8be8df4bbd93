"""The position in the run: saved with each checkpoint and restored exactly."""

from lightning_coll.strategy.parts.part import Part


class Resume(Part):
    """The position in the run: saved with each checkpoint and restored exactly."""

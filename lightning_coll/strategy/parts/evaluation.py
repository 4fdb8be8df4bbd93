"""Each evaluation sample counts once."""

from lightning_coll.strategy.parts.part import Part


class Evaluation(Part):
    """Each evaluation sample counts once."""

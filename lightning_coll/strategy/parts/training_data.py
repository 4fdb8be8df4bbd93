"""Sample order, random streams and accumulation while training."""

from lightning_coll.strategy.parts.part import Part


class TrainingData(Part):
    """Sample order, random streams and accumulation while training."""

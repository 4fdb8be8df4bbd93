"""One run folder for all ranks of a Hydra job, and plain hyperparameters in its checkpoints."""

from lightning_coll.strategy.parts.part import Part


class HydraRun(Part):
    """One run folder for all ranks of a Hydra job, and plain hyperparameters in its checkpoints."""

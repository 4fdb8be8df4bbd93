"""One turn of the training loop, in which every rank runs one batch."""

from typing import NamedTuple


class Round(NamedTuple):
    ranks: tuple[int, ...] | None = None
    """The ranks whose batch is real, in the order of their micro-batches. None for all, in the order of their ranks."""
    is_stand_in: bool = False
    """Whether this rank runs its batch only so that collectives meet. It then counts for nothing."""


FULL = Round()

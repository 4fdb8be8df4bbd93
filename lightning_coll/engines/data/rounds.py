"""One turn of the training loop, in which every rank runs one batch."""

import enum
from typing import NamedTuple


class Round(NamedTuple):
    ranks: tuple[int, ...] | None = None
    """The ranks whose batch is real, in the order of their micro-batches. None for all, in the order of their ranks."""
    is_stand_in: bool = False
    """Whether this rank runs its batch only so that collectives meet. It then counts for nothing."""


FULL = Round()
NOBODY = Round((), True)
"""It ends an optimizer step that was open when the data ran out unannounced."""


class WhenDry(enum.Enum):
    """What happens when a rank runs out of data before others. Each value says so to the user."""

    STOP = "all ranks stop"
    STOP_FOR_ITERATOR = "under local_sgd, with a training_step that takes a dataloader_iter, all ranks stop"
    BORROW = "ranks that run out take batches from the others"
    BORROW_FOR_ITERATOR = "ranks that run out take batches from the others, while there is one for each"
    REPEAT = "under local_sgd it stays on its rank, and ranks that run out idle until the epoch ends"

    @property
    def stops(self) -> bool:
        return self in (WhenDry.STOP, WhenDry.STOP_FOR_ITERATOR)

    @property
    def has_stand_ins(self) -> bool:
        return self in (WhenDry.BORROW, WhenDry.REPEAT)

"""State of a model's size that differs by rank. A checkpoint holds every rank's only while that is affordable."""

from typing import TypeVar

from torch import Tensor
from torch.utils._pytree import tree_leaves

from lightning_coll.comm.control import ControlChannel
from lightning_coll.engines.parallel.pinned import to_pinned
from lightning_coll.process.logs import get_logger
from lightning_coll.ranks import get_global_rank

log = get_logger(__name__)

T = TypeVar("T")

LIMIT_BYTES = 2**30
"""For the copies of all ranks but the first, together."""


class RankCopies:
    """``instead`` says what a checkpoint holds of ``subject`` above the limit, and what a resume then does."""

    def __init__(self, subject: str, instead: str) -> None:
        self._subject, self._instead = subject, instead
        self._has_said = False

    def gather(self, own: T, control: ControlChannel) -> list[T] | None:
        """Every rank's ``own`` in host memory, on the first rank. Above the limit, None on all ranks. Collective."""
        call = f"save of {self._subject}"
        size = sum(control.gather(call, sum(leaf.nbytes for leaf in tree_leaves(own) if isinstance(leaf, Tensor)))[1:])
        if size <= LIMIT_BYTES:
            return control.gather_to_first(call, to_pinned(own))
        if not self._has_said and get_global_rank() == control.ranks[0]:
            self._has_said = True
            log.warning(
                "A resume will be inexact: %s would add %.0f MiB to a checkpoint, and the limit is %.0f MiB. %s",
                self._subject,
                size / 2**20,
                LIMIT_BYTES / 2**20,
                self._instead,
            )
        return None

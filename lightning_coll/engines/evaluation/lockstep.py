"""Keeps the ranks in step through evaluation data of which some have more than others."""

from collections.abc import Iterator
from typing import Any

from lightning_coll.comm.control import ControlChannel

NO_BATCH = object()
"""What a rank gets in a round for which only others have a batch."""

_END = 1 << 62


class Lockstep:
    """Yields the ``(batch, batch index, loader index)`` of ``fetcher``, in the same rounds on every rank."""

    def __init__(self, fetcher: Any, control: ControlChannel) -> None:
        self._fetcher = fetcher
        self._control = control
        self._held: tuple[Any, int, int] | None = None
        self._exhausted = False
        self._loader_index = -1
        self.idle = False
        """This rank has no batch in the current round."""
        self.some_rank_sat_out = False
        """Some rank had no batch at all in some loader."""
        self.has_sat_out = False
        """This rank is one of those."""

    def __iter__(self) -> Iterator[tuple[Any, int, int]]:
        return self

    def __next__(self) -> tuple[Any, int, int]:
        if self._held is None and not self._exhausted:
            self._held = next(self._fetcher, None)
            self._exhausted = self._held is None
        own = _END if self._held is None else self._held[2]
        furthest, negated_current = self._control.vote("the next evaluation round", [own, -own])
        current = -negated_current
        self.idle = own != current
        if current == _END:
            raise StopIteration
        self.some_rank_sat_out |= current != self._loader_index and furthest != current
        self.has_sat_out |= current != self._loader_index and self.idle
        self._loader_index = current
        if self._held is None or self.idle:
            return NO_BATCH, -1, current
        item, self._held = self._held, None
        return item

    @property
    def done(self) -> bool:
        return self._held is None and self._fetcher.done

    def __getattr__(self, name: str) -> Any:
        if name == "_fetcher":
            raise AttributeError(name)
        return getattr(self._fetcher, name)

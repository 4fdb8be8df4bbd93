"""Where in a training batch the ranks reduce logged values. They settle it on frames that are sent anyway."""

from collections.abc import Callable
from enum import IntEnum

from lightning_coll.comm.control import Rider, Seat
from lightning_coll.engines.metrics.by_name import Entry, mark_of

_UNSETTLED = (0, 1)
"""In place of a mark and its negation. The maxima then say that ranks differ, whatever the others send."""


class Point(IntEnum):
    """Ranks meet at those up to the latest that any of them has needed, so a run that logs nothing sends nothing."""

    NONE = 0
    WITH_GRADIENTS = 1
    """What is logged before backward is named on the gradient exchange's frame, and needs none of its own."""
    AFTER_STEP = 2
    AFTER_HOOKS = 3
    SHOULD_STOP = 4


class StepPlan:
    """``steps`` gives this rank's values that have yet to be reduced."""

    def __init__(self, steps: Callable[[], list[Entry]]) -> None:
        self._steps = steps
        self._request = Point.NONE
        self._named: list[Entry] = []
        self.backward_has_begun = False
        self.rider = Rider(Seat.LOGGED_VALUES, self._read)
        self.forget_names()

    def request(self, point: Point) -> None:
        self._request = max(self._request, point)

    @property
    def needed(self) -> int:
        """The latest point that any rank had requested as the last frame left."""
        return self.rider.agreed[0]

    def take_alike(self) -> list[Entry] | None:
        """The values of the last frame, if it came after backward had begun and all ranks named the same ones."""
        _, largest, negated_smallest = self.rider.agreed
        named = self._named
        self.forget_names()
        return named if largest == -negated_smallest else None

    def forget_names(self) -> None:
        """On all ranks: the last frame's names are out of date."""
        self.rider.agreed[1:], self._named = _UNSETTLED, []

    def _read(self) -> tuple[int, int, int]:
        if not self.backward_has_begun:
            return self._request, *_UNSETTLED
        self._named = self._steps()
        mark = mark_of(self._named)
        return self._request, mark, -mark

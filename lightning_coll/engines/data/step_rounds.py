"""Steps whose number of micro-batches the world size does not divide.

Micro-batch ``j`` stays on rank ``j % world``, so the ranks take turns at idling, and each uses up its data at the same
pace. With 7 micro-batches on 5 ranks, two steps take these rounds, in which ``-`` is a stand-in::

    rank     0   1   2   3   4
    step 0   0   1   2   3   4
             5   6   -   -   -
    step 1  10  11   7   8   9
             -   -  12  13   -
"""

from collections import deque
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from lightning_coll.engines.data.one_process_epoch import OneProcessEpoch
from lightning_coll.engines.data.order import Plan
from lightning_coll.engines.data.parcel import copy_of
from lightning_coll.engines.data.rounds import FULL, NOBODY, Round, WhenDry


class _MicroBatch(NamedTuple):
    number: int
    batches: list[Any]

    def copied(self) -> "_MicroBatch":
        return _MicroBatch(self.number, copy_of(self.batches))


class StepRounds:
    """Cuts the rows of ``rows``, which hold one batch for each rank, into the rounds of the training loop.

    All ranks read a row together, and those whose batch belongs to a later round keep it until then.
    ``limit`` is ``limit_train_batches``: a count of these rounds, or a fraction of the micro-batches.
    """

    def __init__(self, rows: OneProcessEpoch, limit: float, when_dry: WhenDry) -> None:
        self.rows, self._limit = rows, limit
        self._has_gaps = when_dry is WhenDry.REPEAT  # any row may then hold stand-ins, on any rank
        self._ends_open_steps = when_dry.has_stand_ins
        self._may_reuse_memory = not all(_collates(source.loader) for source in rows.sources)
        self._plan = rows.sources[0].plan
        assert self._plan.step is not None
        self._step: int = self._plan.step
        self.length: int | None = None
        """Rounds in this epoch, if known."""
        self.read = 0
        self.ended_early = False
        self._waiting: deque[_MicroBatch] = deque()
        self._spares: deque[_MicroBatch] = deque(maxlen=2)
        """Copies of this rank's batches on either side of a step's start."""
        self._stand_in: _MicroBatch | None = None
        self._given: dict[int, tuple[Round, int]] = {}
        self._holes: set[int] = set()
        """Places in the rows that hold a stand-in."""
        self._end: int | None = None
        """The place at which the epoch ends, if known."""
        self._measure(None)
        self._planned = self._end

    def open(self, plan: Plan, window: int, as_planned: bool) -> None:
        """Begin an epoch, with the step that starts in the next row. A step has ``window`` rounds."""
        self.rows.open(plan, 1, as_planned)
        self._plan, self.read, self.ended_early = plan, -(-self.rows.read * plan.world // self._step) * window, False
        self.end_epoch()
        self._given, self._holes = {}, set()
        is_capped = as_planned and self._planned and self.rows.planned == -(-self._planned // plan.world)
        self._measure(self._planned if is_capped else None)
        is_limited = isinstance(self._limit, int) and self._end == plan.first(self._limit)
        self.rows.last_ranks = self._end % plan.world if is_limited and self._end else None

    def end_epoch(self) -> None:
        self._waiting.clear()
        self._spares.clear()
        self._stand_in = None

    def round(self, number: int) -> Round:
        return self._given[number][0] if number in self._given else FULL

    def index(self, number: int) -> int:
        """The global index of this rank's micro-batch in that round. A stand-in has that of the one it repeats."""
        return self._given[number][1] if number in self._given else self._plan.index_in(number)

    def __next__(self) -> list[Any]:
        plan, number = self._plan, self.read
        start, stop = plan.first(number), plan.first(number + 1)
        while self.rows.read * plan.world < (stop := self._before_end(stop)):
            self._read_row(start)
        if start >= stop:
            self.ended_early = self.length is not None and number < self.length
            if not (self.ended_early and self._ends_open_steps and start == stop and start % self._step):
                raise StopIteration
            assert self._stand_in is not None
            self._given[number], self.read = (NOBODY, self._stand_in.number), number + 1
            return self._stand_in.copied().batches
        ranks = tuple(index % plan.world for index in range(start, stop) if index not in self._holes)
        self._holes.difference_update(range(start, stop))
        self.read += 1
        if start % self._step == 0:  # a resumed run has read the same rows, and so gets the same stand-in
            self._stand_in = next(spare for spare in reversed(self._spares) if spare.number < start + plan.world)
        if self.read < (self.length or 0):
            self._look_for_end(stop)
        assert self._stand_in is not None
        is_real = plan.rank in ranks
        own = self._waiting.popleft() if is_real else self._stand_in.copied()  # the step may change it
        self._given[number] = Round(ranks, not is_real), own.number
        self._given.pop(number - 2, None)  # Lightning reads at most one ahead
        return own.batches

    def _before_end(self, place: int) -> int:
        return place if self._end is None else min(place, self._end)

    def _look_for_end(self, stop: int) -> None:
        """A last round must be known as such, or its step is never taken. Within a step the weights hold still."""
        if self.rows.is_uneven and stop % self._step and self.rows.read * self._plan.world == stop != self._end:
            self._read_row(stop)
        self.ended_early = stop == self._end

    def _read_row(self, start: int) -> None:
        plan, row = self._plan, self.rows.read
        if self._may_reuse_memory and self._waiting:
            self._waiting.append(self._waiting.pop().copied())
        if (batches := next(self.rows, None)) is None:
            self._end = row * plan.world
            return
        if (real := self.rows.round(row).ranks) is not None:
            self._holes |= {row * plan.world + rank for rank in set(range(plan.world)).difference(real)}
            if not self._has_gaps:
                self._end = self._before_end(row * plan.world + len(real))
        own = _MicroBatch(plan.index(row), batches)
        if (own.number + plan.world) % self._step < 2 * plan.world:
            self._spares.append(own.copied())
        if own.number >= start and own.number not in self._holes:  # a resumed run reads its first row again
            self._waiting.append(own)

    def _measure(self, most: int | None) -> None:
        plan, rows = self._plan, self.rows
        if rows.length is None or rows.total is None:
            self.length = self._end = None
            return
        ends = rows.length * plan.world if self._has_gaps else rows.total, rows.dealt_end(), most
        end, unit = min(each for each in ends if each is not None), plan.whole_steps or 1
        limit = plan.first(self._limit) if isinstance(self._limit, int) else int(end // unit * self._limit) * unit
        self._end = min(end, limit)
        self.length = plan.rounds_for(self._end)


def row_limit(plan: Plan, limit: float) -> float:
    """For the rows below a `StepRounds` with this ``limit``."""
    if plan.step is None:
        return limit
    return -(-plan.first(limit) // plan.world) if isinstance(limit, int) else 1.0


def _collates(loader: Any) -> bool:
    """Whether each batch is made anew, so that reading the next leaves it alone."""
    return isinstance(loader, DataLoader) and loader.batch_sampler is not None

"""One rank's training loaders, read side by side, and the states from which a checkpoint can go on."""

import itertools
import math
from collections import deque
from collections.abc import Generator, Sequence
from typing import Any

from lightning_coll.engines.data.attribute_tracker import Record
from lightning_coll.engines.data.order import Plan
from lightning_coll.engines.data.parcel import copy_of
from lightning_coll.engines.data.source import END, Source, State, note_progress

States = list[State | None]
Batches = list[Any]
"""One batch of each loader."""


class OwnBatches:
    """``mode`` is a ``CombinedLoader``'s. Counts are of this rank's own batches, whichever rank trains on them."""

    def __init__(self, sources: Sequence[Source], mode: str) -> None:
        self.sources, self._mode = sources, mode
        self.resumes = False
        """Whether the next epoch that is opened is one that an earlier run began."""
        self.behind: tuple[int, int] | None = None
        """Until `catch_up`: how many batches an earlier run had taken, and how many it had asked the loaders for."""
        self._read = 0
        self._most: float = math.inf
        self._has_ended = False
        self._held: deque[Batches] = deque()
        self._reader: Generator[Batches, None, None] | None = None
        self._states: dict[int, States] = {}

    @property
    def is_open(self) -> bool:
        return self._reader is not None

    @property
    def taken(self) -> int:
        return self._read - len(self._held)

    # From epoch to epoch

    def resume_at(self, first: int, states: States, tracked: Sequence[Record | None]) -> None:
        """The loaders were in ``states`` after ``first`` batches."""
        self._read, self._states, self.resumes, self.behind = first, {first: states}, True, None
        for source, record in zip(self.sources, tracked, strict=True):
            source.load_tracked_state(record)

    def resume_from(self, place: Record) -> None:
        """Go on at a `place`, once `catch_up` has been called."""
        self.resume_at(place["from"], place["loaders"], place["memories"])
        self.behind = place["taken"], place["asked"]

    def prepare(self, plan: Plan) -> None:
        """From here on the sources know the epoch's length."""
        if not self.resumes:
            self._read, self._states, self.behind = 0, {}, None
        for source in self.sources:
            source.prepare(plan, self._read)

    def open(self, most: float, length_is_sure: bool) -> None:
        states = self._states.get(self._read) or [None] * len(self.sources)
        self._most, self._has_ended, self.resumes = most, False, False
        self._held.clear()
        self._reader = self._combine(self._read, states, length_is_sure)

    def end_epoch(self, whole: bool) -> None:
        """Let go of the loaders' iterators. Unless the epoch is ``whole``, a checkpoint may yet point into it."""
        if self._reader is None:
            return
        for source in self.sources:
            source.end_epoch(whole)
        if whole:
            self._read, self._states, self.behind = 0, {}, None
        self.keep_states()
        self._held.clear()
        self._reader.close()
        self._reader = None

    # Reading

    def catch_up(self) -> Batches | None:
        """Read as far as the earlier run had. Return the last batch that it had taken."""
        assert self.behind is not None
        (taken, asked), self.behind, last = self.behind, None, None
        for source in self.sources:
            source.is_behind = True
        for _ in range(taken - self._read):
            last = self._next() or last
            note_progress()
        last = copy_of(last)
        self.has(asked - taken)
        for source in self.sources:
            source.settle()
        return last

    def take(self) -> Batches | None:
        return self._held.popleft() if self._held else self._next()

    def put_back(self, batches: Batches) -> None:
        self._held.appendleft(batches)

    def has(self, count: int) -> bool:
        """Whether this many can still be taken. It reads them to find out."""
        while len(self._held) < count and not self._has_ended:
            if self._held:  # a loader may fill the same tensors again
                self._held[-1] = copy_of(self._held[-1])
            if batches := self._next():
                self._held.append(batches)
                note_progress()
        return len(self._held) >= count

    def _next(self) -> Batches | None:
        assert self._reader is not None
        if self._has_ended:
            return None
        batches = next(self._reader, None)  # also with a length of 0, since ranks compare their first batches
        if batches is None or self._read >= self._most:
            self._has_ended = True
            return None
        self._read += 1
        self._has_ended = self._read == self._most
        return batches

    def _combine(self, first: int, states: States, length_is_sure: bool) -> Generator[Batches, None, None]:
        lengths = [source.length() or 0 if source.length_is_sure else math.inf for source in self.sources]
        cycling = self._mode == "max_size_cycle" and len(lengths) > 1
        readers = [
            source.read(first, cycling and (length < max(lengths) or length == math.inf), state)
            for source, length, state in zip(self.sources, lengths, states, strict=True)
        ]
        for done in itertools.count(first):
            batches = [next(reader, END) for reader in readers]
            if (all if self._mode == "max_size" else any)(batch is END for batch in batches):
                return
            if cycling and not length_is_sure and all(source.is_spent(done) for source in self.sources):
                return
            yield [None if batch is END else batch for batch in batches]

    # For checkpoints

    def keep_states(self) -> None:
        if self._read not in self._states and self._is_stateful:
            self._states[self._read] = self._states_now()

    def states(self, count: int | None) -> States:
        """The sources' states after ``count`` batches, or with None the latest; None for each that is not known."""
        if self._reader is not None and (count is None or (count == self._read and count not in self._states)):
            return self._states_now()
        return self._states.get(self._read if count is None else count) or [None] * len(self.sources)

    def tracked_states(self, count: int | None) -> list[Record | None]:
        """What else a run needs to go on after ``count`` batches, or with None in the next epoch."""
        return [source.tracked_state(count) for source in self.sources]

    def place(self, taken: int) -> Record:
        """All that a run needs to go on after ``taken`` batches, even if the loaders have run out."""
        first = self.way_back(taken)
        asked = self.behind[1] if self.behind else self._read + self._has_ended
        states = {"loaders": self.states(first), "memories": self.tracked_states(first)}
        return {"from": first, "taken": taken, "asked": asked, **states}

    def way_back(self, taken: int) -> int:
        """The latest count from which the last of ``taken`` batches can be read again, or else ``taken``.

        A state from after that batch will not do: the loader may have met its end by then, and would start afresh.
        """
        earlier = [count for count in self._states if count < taken]
        return max(earlier, default=taken) if self._is_stateful else max(taken - 1, 0)

    def forget_before(self, count: int) -> None:
        """No checkpoint will point at an earlier batch."""
        for source in self.sources:
            source.forget_before(count)
        for earlier in [earlier for earlier in self._states if earlier < count]:
            del self._states[earlier]

    @property
    def _is_stateful(self) -> bool:
        return any(source.stateful for source in self.sources)

    def _states_now(self) -> States:
        return [source.state() if source.stateful else None for source in self.sources]

"""One training loader, read from any point of an epoch."""

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from lightning_coll.comm.calls import waiting
from lightning_coll.engines.data import order
from lightning_coll.engines.data.attribute_tracker import AttributeTracker, Record, slots_of
from lightning_coll.engines.data.iterable_seeding import (
    PassSeeder,
    Reseed,
    has_persistent_workers,
    opening_without_a_draw,
    persistent_workers_seeded,
)
from lightning_coll.engines.data.order import Plan, length_of
from lightning_coll.engines.data.streams import Key, generators_kept, global_states, remember_generators, seeds_of_rank
from lightning_coll.process.logs import get_logger

log = get_logger(__name__)

State = dict[str, Any]
END = object()


class Source:
    """Any iterable of batches that is already this rank's own. Without a saved state, it is read up to its place.

    ``number`` is its place among the loaders that are read side by side, each with random streams of its own.
    """

    seeks = False
    """Whether it starts anywhere without loading what comes before."""

    def __init__(self, loader: Any, plan: Plan, number: int) -> None:
        self.loader = loader
        self.plan = plan
        self.by_batch: bool | None = None
        """Whether each batch is seeded even on ranks that were seeded alike. It is so if they give the same first
        batch: the iterable then takes no share, and only their draws can set the ranks apart."""
        self.same_on_all_ranks: Callable[[Any], bool] | None = None
        """Collective, and set only if all ranks will call it."""
        self.was_repositioned = False
        """Whether the user's code had moved it on a resume, so that its length may have been that of the rest."""
        self.is_behind = False
        """Set on a resume if that run had read more than the first batch that this one reads, until `settle`."""
        self._suffix = f" {number}" if number else ""
        self._born = plan.epoch
        self._done = 0
        self._lap = 0  # where in the epoch the present pass began
        self._pulled = 0
        self._calls, self._cycled = 0, False  # what this epoch has asked of the user's object
        self._one_shot = isinstance(loader, Iterator) and length_of(loader) is None
        self._pass: Iterator[Any] | None = None
        self._restored = False  # whether the present pass began at a state that was loaded
        self._stream: PassSeeder | None = None
        self._resume_stream: Callable[[], None] | None = None
        self._saved_stream: list[Any] | None = None
        self._tracker = self._make_tracker()
        self._loaded: Record | None = None
        self._unsettled: Record | None = None
        self._must_replay = self._in_epoch = self._used = self._opening = False

    def length(self) -> int | None:
        """This rank's batches in the epoch, if known."""
        return length_of(self.loader)

    @property
    def length_is_sure(self) -> bool:
        return isinstance(self.loader, Sequence)

    @property
    def saves_itself(self) -> bool:
        return hasattr(self.loader, "state_dict") and hasattr(self.loader, "load_state_dict")

    @property
    def stateful(self) -> bool:
        return self._one_shot or self.saves_itself

    @property
    def may_shuffle(self) -> bool:
        """Whether it may shuffle before it takes its share, and a resumed run can find its random stream."""
        if isinstance(self.loader, DataLoader) and not isinstance(self.loader.dataset, IterableDataset):
            return False
        return not (self.by_batch or self._is_litdata or isinstance(self.loader, Sequence))

    @property
    def _is_litdata(self) -> bool:
        """It shuffles with generators of its own."""
        return self.saves_itself and isinstance(getattr(self.loader, "restore", None), bool)

    @property
    def _keeps_place(self) -> bool:
        return self.saves_itself

    def is_spent(self, done: int) -> bool:
        """Whether the batch just read, which followed ``done`` others, lay beyond the first pass."""
        return self._lap > 0

    def set_epoch(self, epoch: int) -> None:
        """Pass the epoch to samplers that Lightning does not reach."""

    def forget_before(self, taken: int) -> None:
        """No checkpoint will point at an earlier batch."""

    def close(self) -> None:
        """Give back what was borrowed from the user's objects."""

    # From epoch to epoch

    def prepare(self, plan: Plan, first: int = 0) -> None:
        """Begin an epoch, which is to be read from batch ``first`` on."""
        self.end_epoch(whole=True)
        loaded, self._loaded = self._loaded, None
        self._catch_up(loaded or {}, plan, first)
        self._unsettled = loaded if loaded and loaded.get("later") and not self._must_replay else None
        self._must_replay = False
        self.plan, self._lap, self._calls, self._in_epoch = plan, 0, 0, True
        if self._tracker is not None:
            self._tracker.begin()

    def end_epoch(self, whole: bool) -> None:
        """Unless the epoch is ``whole``, a checkpoint may yet point into it."""
        if whole and self._restored and self._done - self._lap == self.length():
            self._finish_pass()
        self._pass, self._restored = None, False
        if whole and self._in_epoch:
            self._in_epoch = False
            if self._tracker is not None:
                self._tracker.end(self._calls, self._cycled)

    def _finish_pass(self) -> None:
        """Many loaders let go of a loaded place only as their pass ends, one call after ``len`` batches."""
        state = self._loader_state()
        with generators_kept():
            if self._pass is not None and next(self._pass, END) is not END:  # the epoch is a slice of a longer pass
                self.loader.load_state_dict(state)

    def tracked_state(self, taken: int | None) -> Record | None:
        """What a run needs, beside the `state`, to go on after ``taken`` batches, or with None in the next epoch."""
        if self._loaded is not None or self._tracker is None:
            return self._loaded
        return self._tracker.record(taken is not None and self._in_epoch, self._calls, self._cycled)

    def load_tracked_state(self, record: Record | None) -> None:
        """Take a checkpoint's `tracked_state`, before the start hooks of the next epoch."""
        self._loaded, self._must_replay, self._in_epoch = record, False, False
        if record is None or "history" not in record or self._tracker is None:
            return
        self.was_repositioned = not self._tracker.adopt(record)
        self._must_replay = not self.was_repositioned and self._replays(record)
        if not self._must_replay and not record["within"]:
            self._tracker.put_back(record)

    def _make_tracker(self) -> AttributeTracker | None:
        return (
            None
            if self._one_shot or self._keeps_place or isinstance(self.loader, Sequence)
            else AttributeTracker(self.loader)
        )

    def _replays(self, record: Record) -> bool:
        return bool(record["replay"]) and not self._pulled

    def _catch_up(self, record: Record, plan: Plan, first: int) -> None:
        if "history" not in record or (tracker := self._tracker) is None:
            return
        if self._must_replay:
            if tracker.history:
                log.info(
                    "Fast-forwarding the training data through %d earlier epochs, as %s goes on where each has ended. "
                    "With state_dict and load_state_dict, a loader would be at its place at once.",
                    len(tracker.history),
                    type(tracker.root).__name__,
                )
            self._replay(plan)
        elif record["within"]:  # the user's code may have moved it to where we are about to read it to
            places = tracker.moved_places(record, sure=True)
            tracker.put_back(record, places)
            self.was_repositioned |= bool(places)

    def _replay(self, plan: Plan) -> None:
        assert self._tracker is not None
        history, self._tracker.history = self._tracker.history, []
        for epoch, (calls, cycled) in enumerate(history, plan.epoch - len(history)):
            self._tell_epoch(epoch)
            self.plan, self._lap, self._calls = replace(plan, epoch=epoch), 0, 0
            self._tracker.begin()
            self._go_through(calls, cycled)
            self._tracker.end(calls, cycled)
            note_progress()
        self._tell_epoch(plan.epoch)

    def _go_through(self, calls: int, cycled: bool) -> None:
        for _ in itertools.islice(self.read(0, cycled, None), calls):
            note_progress()

    def _tell_epoch(self, epoch: int) -> None:
        chains = [order.chain(getattr(self.loader, name, None))[:2] for name in ("sampler", "batch_sampler")]
        for link in {id(link): link for links in chains for link in links}.values():
            if hasattr(link, "set_epoch"):
                link.set_epoch(epoch)

    # Reading

    def state(self) -> State:
        """Where it stands now, in built-in types and whatever the loader saves."""
        state = {"loader": self._loader_state(), "pulled": self._pulled, "lap": self._lap}
        if self._keeps_place and self._resume_stream is not None:
            with generators_kept():
                self._resume_stream()
                state["stream"] = global_states()
        return state

    def progress(self, at_end: bool) -> Any:
        """What reading has changed of all that a checkpoint holds, within the epoch or ``at_end``."""
        return self.state() if self.stateful else self._tracker and self._tracker.changes(at_end)

    def read(self, first: int, cycle: bool, state: State | None) -> Iterator[Any]:
        """Yield the batches from ``first`` on. ``state`` was taken there; for 0, at the end of the epoch before."""
        restored = state is not None and self._load(state, first)
        if state is not None and restored and first:
            self._lap = state["lap"]
        self._done = first if restored or self.seeks else 0
        self._announce_skip(first - self._done)
        self._restored, self._cycled = restored and self.saves_itself, cycle
        try_again = restored and first == 0  # it may first finish the epoch in which it was saved
        while True:
            if self._is_litdata and not (restored and first):
                self.loader.restore = False  # or it would go on in an epoch that limit_train_batches has ended
            self._pass = batches = self._one_pass()
            for batch in batches:
                self._done += 1
                self._calls += not self.seeks
                if self._done > first:
                    if self._unsettled is not None and not self.is_behind:
                        self.settle()
                    yield batch
                else:
                    note_progress()
            self._restored = restored = False
            if not (try_again if self._done == self._lap else cycle):
                self._calls += not self.seeks
                return
            try_again, self._lap = False, self._done

    def settle(self) -> None:
        """It has been read as far as the run that is being resumed had read it."""
        if self._unsettled is not None and self._tracker is not None:
            self._tracker.settle(self._unsettled)
        self._unsettled, self.is_behind = None, False

    def _announce_skip(self, count: int) -> None:
        if count > 0:
            name = type(getattr(self.loader, "dataset", self.loader)).__name__
            log.info("Fast-forwarding the training data (%s) by %d batches, which are loaded and dropped.", name, count)

    def _loader_state(self) -> Any:
        return copy.deepcopy(self.loader.state_dict()) if self.saves_itself else None

    def _load(self, state: State, first: int) -> bool:
        if state["loader"] is not None and self.saves_itself:
            self.loader.load_state_dict(copy.deepcopy(state["loader"]))
            self._pulled = state["pulled"]
            self._saved_stream = state.get("stream") if first or self._one_shot else None
            return True
        if self._one_shot:
            count = max(state["pulled"] - self._pulled, 0)
            self._announce_skip(count)
            for _ in itertools.islice(self._one_pass(), count):
                note_progress()
        return self._one_shot

    def _one_pass(self) -> Iterator[Any]:
        self._used = self._opening = True
        try:
            iterator, batch = self._open()
        finally:
            self._opening = False
        while batch is not END:
            yield batch
            batch = self._next(iterator)

    def _open(self) -> tuple[Iterator[Any], Any]:
        """An iterator, and its first batch."""
        if self._one_shot and self._stream is not None:
            iterator = iter(self.loader)
            return iterator, self._next(iterator)
        reseed = self._reseed()
        self._stream = stream = PassSeeder(reseed, self._first_key("open", self._lap, reseed))
        stream.saved, self._saved_stream = self._saved_stream, None
        with ExitStack() as opening:
            for number, loader in enumerate(self._persistent_loaders()):
                key = self._key(f"workers of loader {number}", self._lap)
                opening.enter_context(persistent_workers_seeded(loader, key))
            if self._done != self._lap and isinstance(self.loader, DataLoader) and not self.loader.num_workers:
                opening.enter_context(opening_without_a_draw(self.loader, self._key("open", self._lap)))
            iterator = iter(self.loader)
            batch = self._next(iterator, first=True)
        if self._takes_no_share(batch):
            stream.reseed, stream.unbroken, self._resume_stream = Reseed.EACH_BATCH, False, None
        return iterator, batch

    def _next(self, iterator: Iterator[Any], first: bool = False) -> Any:
        if (stream := self._stream) is None:  # our sampler seeds whoever loads the batch
            return next(iterator, END)
        if not first and self._resume_stream is not None:
            self._resume_stream()
        done = self._pulled if self._one_shot else self._done
        at_start = done == (0 if self._one_shot else self._lap)
        seed, name, epoch, index = self._first_key("load", done, stream.reseed) if at_start else self._key("load", done)
        stream.before_batch((seed, name, self._born if self._one_shot else epoch, index))  # a generator has no epochs
        batch = next(iterator, END)
        self._resume_stream = remember_generators() if stream.goes_on() else None
        self._pulled += batch is not END
        if first and self._lap == 0 and self._tracker is not None:
            self._tracker.after_first_item()
        return batch

    def _takes_no_share(self, first_batch: Any) -> bool:
        compare, self.same_on_all_ranks = self.same_on_all_ranks, None
        if compare is not None:
            self.by_batch = compare(first_batch)
        return compare is not None and bool(self.by_batch)

    def _reseed(self) -> Reseed:
        if not self.may_shuffle or self.plan.world == 1:
            return Reseed.EACH_BATCH
        return Reseed.FIRST_BATCH if any(self.plan.alike) else Reseed.UNLESS_SELF_SEEDED

    def _persistent_loaders(self) -> list[DataLoader]:
        if isinstance(self.loader, Sequence):
            return []
        found = [self.loader, *(slot.get() for slot in slots_of(self.loader).values())]
        return list(dict.fromkeys(filter(has_persistent_workers, found)))

    def _key(self, stream: str, done: int, shared: bool = False) -> Key:
        plan = self.plan
        return plan.seed, stream + self._suffix, plan.epoch, plan.index(done) - plan.rank * shared

    def _first_key(self, stream: str, done: int, reseed: Reseed) -> Key:
        """For an iterable's opening and first batch: shared by the ranks for each generator that was seeded alike."""
        plan = self.plan
        if plan.seeded_alike or reseed is not Reseed.FIRST_BATCH:
            return self._key(stream, done, plan.seeded_alike)
        return seeds_of_rank(plan.seed, plan.rank, plan.alike), *self._key(stream, done, True)[1:]


def note_progress() -> None:
    """The watchdog counts waits and trained batches, and would take a long fast-forward for a hang."""
    with waiting("fast-forwarding the training data", ()):
        pass

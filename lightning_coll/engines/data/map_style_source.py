"""The reader of a map-style ``DataLoader``, which starts anywhere in an epoch without loading what comes before."""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from numbers import Integral
from typing import Any

from torch.utils.data import DataLoader, Dataset

from lightning_coll.engines.data import order
from lightning_coll.engines.data.attribute_tracker import AttributeTracker, Record, Slot, trial_copy
from lightning_coll.engines.data.dataloader_sources import DataLoaderSource, has_own_worker_init
from lightning_coll.engines.data.dataset_generators import (
    States,
    WorkerStates,
    begin_task,
    generator_states,
    generators_in,
    reporting,
    set_generator_states,
)
from lightning_coll.engines.data.order import Plan
from lightning_coll.engines.data.sampler_proxy import Seeding
from lightning_coll.engines.data.source import State
from lightning_coll.engines.data.streams import generators_kept, seed_all
from lightning_coll.process.logs import get_logger

log = get_logger(__name__)

_MOST_TRIALS = 6


class MapStyleSource(DataLoaderSource):
    """We skip the batches that a checkpoint has behind it, so a sampler must begin at the start of its epoch.

    One that the user's code has moved is set back. Failing that, it is taken to stand at the right batch.
    """

    seeks = True

    def __init__(self, loader: DataLoader, plan: Plan, number: int) -> None:
        super().__init__(loader, plan, number)
        self._head: list[int] | None = None  # the first indices that the sampler gave in this epoch
        self._skipped = 0  # batches of this epoch that the sampler leaves out by itself
        self._before: Record = {}  # how this epoch began in the run that we resume
        self._next_epoch = plan.epoch
        self._reports: WorkerStates | None = None
        self._worker_states: list[States | None] = [None] * loader.num_workers  # as the next pass finds them
        self._private: dict[str, Slot] = {}
        self._first_states: States = {}
        self._find_generators()

    # The dataset's private generators

    def _find_generators(self) -> None:
        if not self._keeps_place:
            self._private = generators_in(self.loader.dataset, self.given.collate_fn)

    @property
    def stateful(self) -> bool:
        return self.saves_itself or bool(self._private and not self.loader.num_workers)

    def state(self) -> State:
        return {**super().state(), "generators": generator_states(self._private)}

    def _load(self, state: State, first: int) -> bool:
        if first:
            set_generator_states(self._private, state.get("generators", {}))
        return super()._load(state, first)

    def forget_before(self, taken: int) -> None:
        if self._reports is not None:
            self._reports.forget_before(taken)

    def _open(self) -> tuple[Iterator[Any], Any]:
        loader, workers = self.loader, self.loader.num_workers
        in_order = workers and getattr(loader, "in_order", True) and not (self._keeps_place or self._skipped)
        reports = in_order and (self._private or has_own_worker_init(loader))
        if reports:
            self._done -= self._done % workers  # each batch must go to the worker that it went to before
            self._reports = WorkerStates(self._worker_states, self._done)
        return self._start(False, reporting(loader) if reports else nullcontext())

    def _seeding(self, done: int) -> Seeding:
        seeding = partial(seed_all, *self._key("load", done))
        if self._reports is None:
            return seeding
        worker = done % self.loader.num_workers
        states, self._worker_states[worker] = self._worker_states[worker], None
        return partial(begin_task, self._reports.number, done, states, seeding)

    def _states_in_workers(self, taken: int | None) -> list[States | None]:
        if self._reports is None:
            return []
        if taken is not None and self._in_epoch:
            return self._reports.before(taken - taken % self.loader.num_workers)
        return self._reports.before(self._done) if self.loader.persistent_workers else []

    def _begin_generators(self, record: Record) -> None:
        if self._reports is not None and "workers" not in record:  # without what they have loaded ahead
            self._worker_states = self._states_in_workers(None) or self._worker_states
        self._reports = None
        self._find_generators()
        set_generator_states(self._private, record.get("first states", {}))
        self._first_states = generator_states(self._private)

    # The sampler's place

    def _make_tracker(self) -> AttributeTracker | None:
        if order.is_standard(self.sampler):
            return None
        held = [value for link in order.chain(self.sampler) for value in getattr(link, "__dict__", {}).values()]
        return AttributeTracker(
            self.sampler, [self.loader.dataset, *(value for value in held if isinstance(value, Dataset))]
        )

    def tracked_state(self, taken: int | None) -> Record | None:
        if self._loaded is not None:
            return self._loaded
        record = {**(super().tracked_state(taken) or {}), "workers": self._states_in_workers(taken)}
        if taken is not None and self._in_epoch:
            return {**record, "first states": self._first_states, "head": self._head, "size": self._size()}
        return {**record, "generators": generator_states(self._private)}

    def _size(self) -> int | None:
        """What the sampler's length was as the epoch began."""
        raise NotImplementedError

    def load_tracked_state(self, record: Record | None) -> None:
        super().load_tracked_state(record)
        workers = (record or {}).get("workers", ())
        self._worker_states = list(workers) if len(workers) == self.loader.num_workers else self._worker_states
        set_generator_states(self._private, (record or {}).get("generators", {}))

    def _replays(self, record: Record) -> bool:
        # One without set_epoch may be counting its passes where we do not see it.
        return not self._used and (record["replay"] or not self._takes_epoch)

    @property
    def _takes_epoch(self) -> bool:
        return any(hasattr(link, "set_epoch") for link in order.chain(self.sampler))

    def _catch_up(self, record: Record, plan: Plan, first: int) -> None:
        missed, self._next_epoch = plan.epoch - self._next_epoch, plan.epoch + 1
        self._head, self._skipped, self._before = None, 0, record if first else {}
        self._begin_generators(record)
        if (tracker := self._tracker) is None:
            return
        if "history" not in record and (missed > 0 or first):  # so go by what the sampler looks like
            places = tracker.moved_places(record, sure=True)
            self.was_repositioned = any("values" in record or "consumed" in path for path in places)
            self._skipped = first * self.was_repositioned
            self._must_replay = missed > 0 and not (self.was_repositioned or self._takes_epoch)
            tracker.history = [(self.length() or 0, False)] * missed
        if self._must_replay and tracker.history:
            name = type(order.chain(self.sampler)[-1]).__name__
            log.info("Drawing the indices of %d earlier epochs again, for %s.", len(tracker.history), name)
            before, self._before = self._before, {}
            self._replay(plan)
            self._before = before
        self.plan = plan
        if record.get("within"):
            self._set_back(tracker, record)

    def _set_back(self, tracker: AttributeTracker, record: Record) -> None:
        """Undo the user's repositioning, if a copy of the sampler then begins the epoch as it did before."""
        places = tracker.moved_places(record, sure=False) if record["head"] else []
        for also in [[], *([path] for path in places[:_MOST_TRIALS]), places] if places else []:
            if (trial := trial_copy(self.sampler, tracker.without)) is None:
                break
            tracker.put_back(record, also, trial)
            if _same_start(self._first_indices(trial), record["head"]):
                tracker.put_back(record, also)
                self.was_repositioned |= bool(also)
                return
        if not self._must_replay and not places:
            tracker.put_back(record)

    def _note_head(self, index: Any, first: int) -> None:
        """A sampler that does not begin as it did before is not at the epoch's start, or has another order."""
        assert self._tracker is not None
        self._tracker.after_first_item()
        self._head = _plain(index)
        if self._before.get("head") and not _same_start(self._head, self._before["head"]):
            self._head, self._skipped, self.was_repositioned = self._before["head"], first, True

    def _first_indices(self, sampler: Any) -> list[int] | None:
        with generators_kept():
            try:
                return _plain(self._first_item(sampler))
            except Exception:  # we may have given it a state that it refuses
                return None

    def _first_item(self, sampler: Any) -> Any:
        raise NotImplementedError


def _same_start(some: list[int] | None, others: list[int] | None) -> bool:
    """The batch size may have changed."""
    return bool(some and others) and all(one == other for one, other in zip(some or (), others or (), strict=False))


def _plain(index: Any) -> list[int] | None:
    """The numbers in a batch of indices, which may be nested."""
    if isinstance(index, list | tuple):
        return [number for item in index for number in _plain(item) or ()]
    if hasattr(index, "tolist") and not isinstance(index, Integral):
        return _plain(index.tolist())
    return [int(index)] if isinstance(index, Integral) else None

"""The private generators of a map-style dataset and its ``collate_fn``.

From a worker, each batch brings their states back with it. A resumed run sends them out with each worker's first task.
"""

import itertools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import DataLoader, get_worker_info

from lightning_coll.engines.data.attribute_tracker import Slot, slots_of
from lightning_coll.engines.data.generators import is_private_generator, plain_state, set_plain_state
from lightning_coll.engines.data.sampler_proxy import OnArrival, Seeding

States = dict[str, Any]

_numbers = itertools.count()
_passes: "weakref.WeakValueDictionary[int, WorkerStates]" = weakref.WeakValueDictionary()


def generators_in(dataset: Any, collate: Any) -> dict[str, Slot]:
    slots = slots_of({"dataset": dataset, "collate": collate})
    return {path: slot for path, slot in slots.items() if is_private_generator(slot.get())}


def generator_states(slots: dict[str, Slot]) -> States:
    return {path: plain_state(slot.get()) for path, slot in slots.items() if is_private_generator(slot.get())}


def set_generator_states(slots: dict[str, Slot], states: States) -> None:
    for path, state in states.items():
        if path in slots:
            set_plain_state(slots[path].get(), state)


class WorkerStates:
    """One pass's states. Worker ``w`` of ``n`` makes the batches ``w``, ``w + n`` and so on."""

    def __init__(self, before: list[States | None], first: int) -> None:
        """``before`` is each worker's state ahead of batch ``first``, a multiple of their number."""
        self.number, self._workers = next(_numbers), len(before)
        self.after = {first - self._workers + worker: states for worker, states in enumerate(before)}
        _passes[self.number] = self

    def before(self, batch: int) -> list[States | None]:
        """Each worker's state after the last that it made of the batches ahead of ``batch``."""
        after = dict(self.after)  # the thread that pins memory may be adding to it
        latest = {count % self._workers: after[count] for count in sorted(after) if count < batch}
        return [latest.get(worker) for worker in range(self._workers)]

    def forget_before(self, batch: int) -> None:
        for count in [count for count in list(self.after) if count < batch - 2 * self._workers]:
            del self.after[count]


class _Reporter:
    """Stands in for ``collate_fn`` and ``worker_init_fn`` in a worker."""

    present: "_Reporter | None" = None

    def __init__(self, collate: Callable[[Any], Any], init: Callable[[int], None] | None) -> None:
        self._collate, self._init = collate, init
        self.slots: dict[str, Slot] = {}
        self.task: tuple[int, int] | None = None
        self._batches = 0

    def start(self, worker: int) -> None:
        if self._init is not None:
            self._init(worker)
        _Reporter.present = self
        self._find()

    def __call__(self, items: Any) -> Any:
        batch, task, self.task = self._collate(items), self.task, None
        self._batches += 1
        if self._batches == 1:
            self._find()
        return OnArrival(_arrive, (*task, generator_states(self.slots), batch)) if task and self.slots else batch

    def _find(self) -> None:
        worker = get_worker_info()
        self.slots = {} if worker is None else generators_in(worker.dataset, self._collate)


def _arrive(number: int, count: int, states: States, batch: Any) -> Any:
    """The report unpickles as its batch, so nothing on the way has to know of it."""
    if (reports := _passes.get(number)) is not None:
        reports.after[count] = states
    return batch


def begin_task(number: int, count: int, states: States | None, seeding: Seeding) -> None:
    """In a worker, before batch ``count`` of pass ``number`` is loaded."""
    if (reporter := _Reporter.present) is not None:
        reporter.task = number, count
        set_generator_states(reporter.slots, states or {})
    seeding()


@contextmanager
def reporting(loader: DataLoader) -> Iterator[None]:
    """Workers that start within the block send their generators' states with each batch."""
    given = loader.collate_fn, loader.worker_init_fn
    loader.collate_fn = reporter = _Reporter(*given)
    loader.worker_init_fn = reporter.start
    try:
        yield
    finally:
        loader.collate_fn, loader.worker_init_fn = given

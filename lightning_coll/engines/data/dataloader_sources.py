"""Readers for a ``DataLoader``. Each iterates a copy of it whose sampler is ours."""

import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from lightning_coll.engines.data import order
from lightning_coll.engines.data.attribute_tracker import AttributeTracker
from lightning_coll.engines.data.iterable_seeding import Reseed, seed_in_turn, without_streams, workers_seeded
from lightning_coll.engines.data.loader_copy import index_sampler, with_index_sampler
from lightning_coll.engines.data.order import Plan
from lightning_coll.engines.data.sampler_proxy import SamplerIterator, SamplerProxy, Seeding
from lightning_coll.engines.data.source import END, Source, State
from lightning_coll.engines.data.streams import seed_all


class DataLoaderSource(Source):
    def __init__(self, loader: DataLoader, plan: Plan, number: int) -> None:
        self.given = loader
        self.sampler: Any = index_sampler(loader)
        self.torchdata = is_torchdata(loader)
        self._generators = order.SamplerGenerators([loader, *order.chain(self.sampler)])
        super().__init__(self._with_our_sampler(loader), plan, number)

    def _with_our_sampler(self, loader: DataLoader) -> DataLoader:
        return with_index_sampler(loader, SamplerProxy(self.sampler, self))

    @property
    def _keeps_place(self) -> bool:
        if not self.torchdata:
            return self.saves_itself
        opens = getattr(type(self.loader.dataset), "__iter__", None)  # what it returns may have a state as well
        return hasattr(self.loader.dataset, "state_dict") or not (opens is None or inspect.isgeneratorfunction(opens))

    def set_epoch(self, epoch: int) -> None:
        if self.loader.batch_sampler is not None and hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)

    def close(self) -> None:
        self._generators.put_back()
        self.loader._iterator = None  # ends persistent workers

    def indices(self) -> Iterator[Any]:
        """A pass for the loader: from our place if we asked for it, and a whole one for anyone else."""
        if not self._opening:
            return self._whole_pass()
        return SamplerIterator(partial(self._draw, cycle=self._cycled), self._done, self.loader.num_workers > 0)

    def _whole_pass(self) -> Iterator[Any]:
        yield from self.sampler

    def _draw(self, done: int, cycle: bool) -> Iterator[tuple[Seeding | None, Any]]:
        raise NotImplementedError

    def _loader_state(self) -> Any:
        return super()._loader_state() if self._used else None  # asking would make torchdata start a pass

    def _load(self, state: State, first: int) -> bool:
        if self.torchdata and not _holds_dataset_state(state["loader"]):
            return False  # it would only count batches, which we do ourselves and for any number of workers
        restored = super()._load(state if first else {**state, "loader": without_streams(state["loader"])}, first)
        if restored and first == 0 and self.torchdata and not state["loader"].get("_iterator_finished"):
            self._use_up_position()
        return restored

    def _use_up_position(self) -> None:
        """The position in the earlier epoch goes, and the dataset's state stays."""
        iter(self.loader)

    def _finish_pass(self) -> None:
        if not self.torchdata:
            super()._finish_pass()

    def _start(self, shared: bool, around: AbstractContextManager[None]) -> tuple[Iterator[Any], Any]:
        """Open the loader and take its first batch, as late as which subclasses may start their workers."""
        seed, stream, epoch, index = self._key("open", self._lap, shared)
        if self.loader.persistent_workers:  # a resumed run's get the same ``get_worker_info().seed``
            epoch, index = self._born, self.plan.rank * (not shared)
        seed_all(seed, stream, epoch, index)
        self._stream = None
        with around:
            iterator = iter(self.loader)
            return iterator, next(iterator, END)


class IterableDatasetSource(DataLoaderSource):
    """A loader over an ``IterableDataset``."""

    _passes = 0
    _workers_are_alike = False

    @property
    def may_shuffle(self) -> bool:
        # Of the loaders that keep their place, only torchdata's ask the workers, whose streams must be saved as well.
        asks_workers = self.torchdata and hasattr(self.loader.dataset, "state_dict")
        return super().may_shuffle and (asks_workers or not (self.loader.num_workers and self._keeps_place))

    def _make_tracker(self) -> AttributeTracker | None:
        return None if self._keeps_place else AttributeTracker(self.loader.dataset)

    def prepare(self, plan: Plan, first: int = 0) -> None:
        super().prepare(plan, first)
        self._workers_are_alike = plan.seeded_alike and self.loader.worker_init_fn is None
        self._seed_generators()

    def _seed_generators(self) -> None:
        epoch = self._born if self.loader.persistent_workers else self.plan.epoch
        self._generators.seed(self.plan.seed, f"order{self._suffix} of rank {self.plan.rank}", epoch)

    def _open(self) -> tuple[Iterator[Any], Any]:
        if not self.loader.num_workers:
            return super()._open()
        iterator, batch = self._start_workers()
        if not self._takes_no_share(batch) or self._restored:
            return iterator, batch
        del iterator  # the workers have gone ahead with the draws of all the others
        self.loader._iterator = None
        self._seed_generators()
        return self._start_workers()

    def _use_up_position(self) -> None:
        with workers_seeded(self.loader, self._key("open", 0), self._reseed()):  # persistent ones start here
            iter(self.loader)

    def _start_workers(self) -> tuple[Iterator[Any], Any]:
        reseed = self._reseed()
        key = self._key("open", self._lap, reseed is Reseed.FROM_INIT or self._workers_are_alike)
        return self._start(self.plan.seeded_alike, workers_seeded(self.loader, key, reseed))

    def _reseed(self) -> Reseed:
        if not self.loader.num_workers:
            return super()._reseed()
        if not self.may_shuffle or self.plan.world * self.loader.num_workers == 1:
            return Reseed.EACH_BATCH
        if has_own_worker_init(self.loader):
            return Reseed.FROM_INIT
        return Reseed.FIRST_BATCH if self._workers_are_alike and self.plan.world > 1 else Reseed.UNLESS_SELF_SEEDED

    def _draw(self, done: int, cycle: bool) -> Iterator[tuple[Seeding | None, Any]]:
        workers, lap = self.loader.num_workers, self._lap
        self._passes = number = self._passes + 1
        for task, index in enumerate(self.sampler, done):
            first_key = self._key("load", task, self._workers_are_alike and task - lap < workers)
            seeding = partial(seed_in_turn, self._key("load", task), first_key, workers * self.plan.world, number)
            yield seeding if workers else None, index


class InPlaceSource(IterableDatasetSource):
    """A loader with workers that keeps its place in its own attributes, as litdata's does, so that no copy will do."""

    def _with_our_sampler(self, loader: DataLoader) -> DataLoader:
        return loader

    def _start(self, shared: bool, around: AbstractContextManager[None]) -> tuple[Iterator[Any], Any]:
        name = "sampler" if self.loader.batch_sampler is None else "batch_sampler"
        vars(self.loader)[name] = SamplerProxy(self.sampler, self)
        try:
            return super()._start(shared, around)
        finally:
            vars(self.loader)[name] = self.sampler


def has_own_worker_init(loader: DataLoader) -> bool:
    """Whether it has one other than that of ``seed_everything(workers=True)``, which seeds each worker differently."""
    function = getattr(loader.worker_init_fn, "func", loader.worker_init_fn)
    return function is not None and getattr(function, "__name__", None) != "pl_worker_init_function"


def is_torchdata(loader: DataLoader) -> bool:
    return hasattr(loader, "next_iter_state")


def _holds_dataset_state(state: object) -> bool:
    return isinstance(state, dict) and any(
        value is not None if name in ("dataset_state", "dataset_iter_state") else _holds_dataset_state(value)
        for name, value in state.items()
    )

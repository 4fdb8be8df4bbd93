"""Readers for a ``DataLoader``. Each iterates a copy of it whose sampler is ours."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from lightning_coll.engines.data import order
from lightning_coll.engines.data.indices import Cursor, Indices, RankSamples, Seeding, iterate_seeded, seed_in_turn
from lightning_coll.engines.data.loader_copy import can_copy, index_sampler, with_index_sampler
from lightning_coll.engines.data.order import Order, Plan
from lightning_coll.engines.data.source import END, Source, State
from lightning_coll.engines.data.streams import seed_all
from lightning_coll.errors import ConfigError
from lightning_coll.local.logs import get_logger

log = get_logger(__name__)


class _LoaderSource(Source):
    def __init__(self, loader: DataLoader, plan: Plan, number: int) -> None:
        self.given = loader
        self.sampler: Any = index_sampler(loader)
        self._generators = order.OwnGenerators([loader, *order.chain(self.sampler)])
        self._torchdata = _is_torchdata(loader)
        self._cycle: bool | None = None
        self._epochs_drawn = plan.epoch
        self._used = False
        super().__init__(with_index_sampler(loader, Indices(self.sampler, self)), plan, number)

    def set_epoch(self, epoch: int) -> None:
        if self.loader.batch_sampler is not None and hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)

    def close(self) -> None:
        self._generators.put_back()
        self.loader._iterator = None  # ends persistent workers

    def indices(self) -> Iterator[Any]:
        """A pass for the loader: from our place if we asked for it, and a whole one for anyone else."""
        if self._cycle is None:
            return self._whole_pass()
        return Cursor(partial(self._draw, cycle=self._cycle), self._done, self.loader.num_workers > 0)

    def _whole_pass(self) -> Iterator[Any]:
        yield from self.sampler

    def _draw(self, done: int, cycle: bool) -> Iterator[tuple[Seeding, Any]]:
        raise NotImplementedError

    def _seeding(self, done: int, shared: bool = False) -> Seeding:
        return partial(seed_all, *self._key("load", done, shared))

    def _loader_state(self) -> Any:
        return super()._loader_state() if self._used else None  # asking would make torchdata start a pass

    def _load(self, state: State, first: int) -> bool:
        if self._torchdata and not _holds_dataset_state(state["loader"]):
            return False  # it would only count batches, which we do ourselves and for any number of workers
        restored = super()._load(state, first)
        if restored and first == 0 and self._torchdata and not state["loader"].get("_iterator_finished"):
            iter(self.loader)  # uses up the position in the earlier epoch, and keeps the dataset's state
        return restored

    def _one_pass(self, cycle: bool) -> Iterator[Any]:
        self._used, self._cycle = True, cycle
        try:  # subclasses may ask for their indices as late as the first batch
            seed_all(*self._key("open", self._lap, self.plan.seeded_alike and not self.seeks))
            iterator = self._iterate()
            batch = next(iterator, END)
        finally:
            self._cycle = None
        while batch is not END:
            yield batch
            batch = next(iterator, END)

    def _iterate(self) -> Iterator[Any]:
        return iter(self.loader)

    def _missed_epochs(self, epoch: int) -> range:
        """The epochs that a resumed run must draw again for a sampler that can only be keeping count by itself."""
        missed, self._epochs_drawn = range(self._epochs_drawn, epoch), epoch + 1
        if order.is_standard(self.sampler) or any(hasattr(link, "set_epoch") for link in order.chain(self.sampler)):
            return range(0)
        if missed:
            name = type(order.chain(self.sampler)[-1]).__name__
            log.info("Drawing the indices of %d earlier epochs again, as %s has no set_epoch.", len(missed), name)
        return missed


class StreamedLoader(_LoaderSource):
    """A loader over an ``IterableDataset``."""

    _passes = 0
    _alike = False

    def prepare(self, plan: Plan) -> None:
        super().prepare(plan)
        self._generators.seed(plan.seed, f"order{self._suffix} of rank {plan.rank}", plan.epoch)

    def _iterate(self) -> Iterator[Any]:
        # A dataset shuffles as it opens or gives its first batch, and may then take this rank's share of the result.
        # Under ddp, a worker_init_fn is how ranks' workers come to draw differently.
        self._alike = self.plan.seeded_alike and not (self.loader.num_workers and self.loader.worker_init_fn)
        if not self.loader.num_workers:
            return iter(self.loader)
        return iterate_seeded(self.loader, self._key("open", self._lap, self._alike))

    def _draw(self, done: int, cycle: bool) -> Iterator[tuple[Seeding, Any]]:
        plan, workers, lap = self.plan, self.loader.num_workers, self._lap
        self._passes = number = self._passes + 1
        for task, index in enumerate(self.sampler, done):
            shared = self._alike and task - lap < max(workers, 1)
            if workers:
                key = self._key("load", task)
                yield partial(seed_in_turn, key, workers * plan.world, number, plan.rank * shared), index
            else:
                yield self._seeding(task, shared), index


class ShardedLoader(_LoaderSource):
    """A map-style loader whose sampler is the user's business. Skipped indices are drawn but not loaded."""

    seeks = True
    _first_pass: int | None = None

    def length(self) -> int | None:
        return order.length_of(self.sampler)

    @property
    def length_is_sure(self) -> bool:
        return order.is_standard(self.sampler) and self.length() is not None

    def is_spent(self, done: int) -> bool:
        return self._first_pass is not None and done >= self._first_pass

    def prepare(self, plan: Plan) -> None:
        length = self.length()
        for epoch in self._missed_epochs(plan.epoch) if length else ():
            self.plan = replace(plan, epoch=epoch)
            for _ in itertools.islice(self._draw(0, False), length):
                pass
        self._first_pass = None
        super().prepare(plan)

    def _draw(self, done: int, cycle: bool) -> Iterator[tuple[Seeding, Any]]:
        # torch's samplers know nothing of ranks, so shuffling them alike would give all ranks the same batches.
        standard = order.is_standard(self.sampler)
        shared = self.plan.seeded_alike and not standard
        draws_late = not (standard and isinstance(self.sampler, BatchSampler))
        self._generators.seed(self.plan.seed, f"order{self._suffix} of rank {self.plan.rank}", self.plan.epoch)
        drawn = 0
        while True:
            before = drawn
            seed_all(*self._key("sampler", drawn, shared))
            for index in self.sampler:
                if drawn >= done:
                    yield self._seeding(drawn), list(index) if type(index) is list else index
                drawn += 1
                if draws_late:
                    seed_all(*self._key("sampler", drawn, shared))
            self._first_pass = self._first_pass or drawn
            if not cycle or drawn == before:
                return


class DealtLoader(_LoaderSource):
    """A map-style loader over all the data: micro-batch ``j`` of one global order goes to rank ``j % world``."""

    seeks = True
    length_is_sure = True
    shift = 0
    """Items of this epoch that an earlier run took, beyond what the count of batches says at this world size."""
    _drawn: Order | None = None

    def __init__(self, loader: DataLoader, plan: Plan, number: int) -> None:
        super().__init__(loader, plan, number)
        vars(index_sampler(self.loader)).update(num_replicas=plan.world, rank=plan.rank)  # so nobody shards it again
        if order.is_plain_batcher(loader.batch_sampler):
            vars(self.loader).update(sampler=RankSamples(self.sampler.sampler, self))

    @property
    def order(self) -> Order:
        return self._drawn or order.outline(self.sampler)

    def length(self) -> int:
        return self.order.without_first(self.shift).rounds(self.plan)

    def samples(self) -> int:
        return self.order.without_first(self.shift).samples_per_rank(self.plan)

    def is_spent(self, done: int) -> bool:
        return done >= self.length()

    def prepare(self, plan: Plan) -> None:
        super().prepare(plan)
        for epoch in (*self._missed_epochs(plan.epoch), plan.epoch):
            self._drawn = self._draw_order(epoch)

    def _draw_order(self, epoch: int) -> Order:
        self._generators.seed(self.plan.seed, "order" + self._suffix, epoch)
        return order.draw_order(self.sampler, self.plan.seed, epoch, "order" + self._suffix)

    def _whole_pass(self) -> Iterator[Any]:
        drawn = (self._drawn or self._draw_order(self.plan.epoch)).without_first(self.shift)
        for done in range(drawn.rounds(self.plan)):
            yield drawn.deal(self.plan, done)

    def _draw(self, done: int, cycle: bool) -> Iterator[tuple[Seeding, Any]]:
        whole, plan = self.order, self.plan
        if cycle and whole.count:
            for count in itertools.count(done):
                yield self._seeding(count), whole.batch(plan.index(count) + self.shift // whole.items_per_batch)
        rest = whole.without_first(self.shift)
        for count in range(done, rest.rounds(plan)):
            yield self._seeding(count), rest.deal(plan, count)


def as_given(loader: Any) -> Any:
    """The user's loader behind a copy of ours, such as an earlier fit's ``trainer.train_dataloader``."""
    if isinstance(loader, DataLoader) and isinstance(indices := index_sampler(loader), Indices):
        return indices._source.given
    return loader


def takes_our_sampler(loader: Any) -> bool:
    """False for other iterables, and for subclasses that make their own batches, hold an iterator or keep a place."""
    if not can_copy(loader) or type(loader).__len__ is not DataLoader.__len__:
        return False
    # After a resume, such a loader would skip its batches from a sampler that has skipped them already.
    keeps_place = hasattr(loader, "load_state_dict") and not _is_torchdata(loader)
    return not keeps_place or isinstance(loader.dataset, IterableDataset)


def make_source(loader: Any, plan: Plan, number: int, may_shard: bool) -> Source:
    """The right reader for ``loader``, the ``number``-th of those that are read side by side."""
    if not takes_our_sampler(loader):
        return Source(loader, plan, number)
    if isinstance(loader.dataset, IterableDataset):
        return StreamedLoader(loader, plan, number)
    sampler = index_sampler(loader)
    if not may_shard or order.is_sharded(sampler):
        return ShardedLoader(loader, plan, number)
    if order.length_of(sampler) is not None:
        return DealtLoader(loader, plan, number)
    if plan.world == 1:
        return ShardedLoader(loader, plan, number)
    raise ConfigError(
        f"The training loader's {type(order.chain(sampler)[-1]).__name__} has no length, so its epoch cannot be "
        "dealt to the ranks. Give it a __len__, or shard it yourself with Trainer(use_distributed_sampler=False)."
    )


def restorable_sampler(source: Source) -> Any:
    """A sampler that we move to its place, and that the user's code may have moved there as well."""
    if not isinstance(source, _LoaderSource) or not source.seeks or source.saves_itself:
        return None
    links = [link for link in order.chain(source.sampler) if not order.is_standard(link)]
    return next((link for link in links if hasattr(link, "load_state_dict") or hasattr(link, "consumed_samples")), None)


def _is_torchdata(loader: DataLoader) -> bool:
    return hasattr(loader, "next_iter_state")


def _holds_dataset_state(state: object) -> bool:
    return isinstance(state, dict) and any(
        value is not None if name in ("dataset_state", "dataset_iter_state") else _holds_dataset_state(value)
        for name, value in state.items()
    )

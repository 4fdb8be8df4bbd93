"""The two ways in which a map-style ``DataLoader`` is shared: by the user's sampler, or by us."""

import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, DataLoader

from lightning_coll.engines.data import order
from lightning_coll.engines.data.loader_copy import index_sampler
from lightning_coll.engines.data.map_style_source import MapStyleSource
from lightning_coll.engines.data.order import Plan, SampleOrder
from lightning_coll.engines.data.sampler_proxy import RankSampler, Seeding
from lightning_coll.engines.data.streams import seed_all


class PreShardedSource(MapStyleSource):
    """A map-style loader whose sampler is the user's business. Skipped indices are drawn but not loaded."""

    _first_pass: int | None = None
    _first = 0
    _announced: int | None = None

    def length(self) -> int | None:
        # After the user's code has moved a sampler, its length may be that of the rest.
        now, before = order.length_of(self.sampler), self._before.get("size")
        return now if now is None or before is None else max(now, min(before, now + self._first))

    def _size(self) -> int | None:
        return self._announced

    @property
    def length_is_sure(self) -> bool:
        return order.is_standard(self.sampler) and self.length() is not None

    def is_spent(self, done: int) -> bool:
        return self._first_pass is not None and done >= self._first_pass

    def prepare(self, plan: Plan, first: int = 0) -> None:
        super().prepare(plan, first)
        self._first_pass, self._first = None, first
        self._announced = self.length()
        self.was_repositioned |= self._announced != order.length_of(self.sampler)

    def _go_through(self, calls: int, cycled: bool) -> None:
        for _ in itertools.islice(self._draw(0, cycled), calls):
            pass

    def _seed_sampler(self, drawn: int) -> None:
        # torch's samplers know nothing of ranks, so shuffling them alike would give all ranks the same batches.
        seed_all(*self._key("sampler", drawn, self.plan.seeded_alike and self._tracker is not None))

    def _first_item(self, sampler: Any) -> Any:
        order.SamplerGenerators(order.chain(sampler), self._generators).seed(*self._generator_key())
        self._seed_sampler(0)
        return next(iter(sampler))

    def _generator_key(self) -> tuple[int, str, int]:
        return self.plan.seed, f"order{self._suffix} of rank {self.plan.rank}", self.plan.epoch

    def _draw(self, done: int, cycle: bool) -> Iterator[tuple[Seeding, Any]]:
        draws_late = self._tracker is not None or not isinstance(self.sampler, BatchSampler)
        self._generators.seed(*self._generator_key())
        drawn, self._calls, try_again = self._skipped, 0, self._tracker is not None
        while True:
            before = drawn
            self._seed_sampler(drawn)
            for index in self.sampler:
                self._calls += 1
                if self._calls == 1 and self._tracker is not None:
                    self._note_head(index, done)
                    drawn = self._skipped
                if drawn >= done:
                    yield self._seeding(drawn), list(index) if type(index) is list else index
                drawn += 1
                if draws_late:
                    self._seed_sampler(drawn)
            self._first_pass = self._first_pass or drawn or None
            # A sampler that was restored to the end of its pass has nothing until that pass is over.
            if not (try_again and not drawn and self.length()) and (not cycle or drawn == before):
                self._calls += 1
                return
            try_again = False


class GlobalOrderSource(MapStyleSource):
    """A map-style loader over all the data: micro-batch ``j`` of one global order goes to rank ``j % world``."""

    length_is_sure = True
    shift = 0
    """Items of this epoch that an earlier run took, beyond what the count of batches says at this world size."""
    _drawn: SampleOrder | None = None
    _announced: SampleOrder | None = None

    def __init__(self, loader: DataLoader, plan: Plan, number: int) -> None:
        super().__init__(loader, plan, number)
        vars(index_sampler(self.loader)).update(num_replicas=plan.world, rank=plan.rank)  # so nobody shards it again
        if order.is_plain_batcher(loader.batch_sampler):
            samples = RankSampler(self.sampler.sampler, self)  # one object in both places, so it gets each epoch once
            vars(self.loader)["sampler"] = vars(self.loader.batch_sampler)["sampler"] = samples
        self._endless = False

    def _size(self) -> int | None:
        return None if self._announced is None else self._announced.items

    @property
    def order(self) -> SampleOrder:
        return self._drawn or order.outline(self.sampler)

    @property
    def overrun(self) -> int:
        """The rounds that the sampler has drawn beyond its length, at which Lightning ends an epoch."""
        return self.order.without_first(self.shift).rounds(self.plan) - self.length()

    def total(self) -> int:
        """The epoch's micro-batches on all ranks."""
        orders = self.order, self._announced or self.order
        return min(each.without_first(self.shift).total(self.plan) for each in orders)

    def length(self) -> int:
        return -(-self.total() // self.plan.world)

    def samples(self) -> int:
        return self.order.without_first(self.shift).samples_per_rank(self.plan)

    def is_spent(self, done: int) -> bool:
        return done >= self.length()

    def prepare(self, plan: Plan, first: int = 0) -> None:
        super().prepare(plan, first)
        self._announced = order.outline(self.sampler)
        self._drawn = drawn = self._draw_epoch()
        if self._tracker is None or not drawn.count:
            return
        self._note_head(drawn.batch(0), first)
        if self._skipped:
            self._drawn = drawn.behind(self.shift + first * plan.world * drawn.items_per_batch)
            tells_the_rest = self._announced.count == drawn.count and not self._endless
            size = self._before.get("size") or (self._drawn if tells_the_rest else self._announced).items
            self._announced = order.outline(self.sampler, size)

    def _go_through(self, calls: int, cycled: bool) -> None:
        assert self._tracker is not None
        self._draw_epoch()
        self._tracker.after_first_item()

    def _draw_epoch(self) -> SampleOrder:
        if (tracker := self._tracker) is None:
            return self._draw_order(self.plan.epoch)
        # What is read beyond the length is lost to a sampler that goes on from there in the next epoch.
        holds_iterator = tracker.holds_iterator()
        drawn = self._draw_order(self.plan.epoch, 0 if self._endless else 1 if holds_iterator else None)
        if drawn.was_stopped and not self._endless:
            self._endless = True
            if not holds_iterator and (start := tracker.record(True, 0, False))["settable"]:
                tracker.put_back(start)
                drawn = self._draw_order(self.plan.epoch, 0)
        # A sampler that was restored to the end of its pass has nothing until that pass is over.
        return drawn if drawn.count else self._draw_order(self.plan.epoch)

    def _first_item(self, sampler: Any) -> Any:
        stream = self.plan.seed, "order" + self._suffix, self.plan.epoch
        order.SamplerGenerators(order.chain(sampler), self._generators).seed(*stream)
        seed_all(*stream)
        len(sampler)  # as `order.draw_order` asks first
        return next(iter(sampler))

    def _draw_order(self, epoch: int, beyond: int | None = None) -> SampleOrder:
        stream = self.plan.seed, "order" + self._suffix, epoch
        self._generators.seed(*stream)
        return order.draw_order(self.sampler, *stream, beyond)

    def _whole_pass(self) -> Iterator[Any]:
        drawn = (self._drawn or self._draw_order(self.plan.epoch)).without_first(self.shift)
        for done in range(drawn.rounds(self.plan) if self._drawn is None else self.length()):
            yield drawn.deal(self.plan, done)

    def _draw(self, done: int, cycle: bool) -> Iterator[tuple[Seeding, Any]]:
        whole, plan = self.order, self.plan
        if cycle and whole.count:
            for count in itertools.count(done):
                yield self._seeding(count), whole.batch(plan.index(count) + self.shift // whole.items_per_batch)
        rest = whole.without_first(self.shift)
        for count in range(done, self.length()):
            yield self._seeding(count), rest.deal(plan, count)

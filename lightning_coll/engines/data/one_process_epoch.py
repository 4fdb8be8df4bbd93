"""An epoch whose batches do not depend on the world size, as ``micro_batches_per_step`` needs."""

from typing import Any

from lightning_coll.engines.data.batch_iterator import EpochBatchIterator
from lightning_coll.engines.data.order import Plan
from lightning_coll.engines.data.own_batches import Batches
from lightning_coll.engines.data.rounds import Round
from lightning_coll.engines.data.sharding import GlobalOrderSource
from lightning_coll.engines.data.source import Source


class OneProcessEpoch(EpochBatchIterator):
    """Loaders that we deal out end where they would in one process. What fills their last round is a stand-in."""

    _end: int | None = None

    def dealt_end(self) -> int | None:
        """The micro-batches of all ranks after which those loaders end the epoch, if they do."""
        totals = [source.total() for source in self.sources if isinstance(source, GlobalOrderSource)]
        if not totals or (self._mode != "min_size" and len(totals) < len(self.sources)):
            return None
        return self._limited((min if self._mode == "min_size" else max)(totals))

    def open(self, plan: Plan, window: int, as_planned: bool = False) -> None:
        super().open(plan, window, as_planned)
        self._end = self.dealt_end()

    def __next__(self) -> Batches:
        plan, number = self.sources[0].plan, self.read
        batches, index = super().__next__(), plan.index(number)
        if self._end is not None and 0 < (real := self._end - number * plan.world) < plan.world:
            self._short.setdefault(number, Round(tuple(range(real)), plan.rank >= real))
        if self._mode == "max_size" and not self.round(number).is_stand_in:
            return [_unless_over(source, index, batch) for source, batch in zip(self.sources, batches, strict=True)]
        return batches

    def _share_of(self, source: Source) -> int:
        if isinstance(source, GlobalOrderSource):
            return -(-self._limited(source.total()) // source.plan.world)
        return super()._share_of(source)

    def _limited(self, total: int) -> int:
        return total if isinstance(self._limit, int) else int(total * self._limit)


def _unless_over(source: Source, index: int, batch: Any) -> Any:
    return None if isinstance(source, GlobalOrderSource) and index >= source.total() else batch

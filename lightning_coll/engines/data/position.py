"""A place in a training run, and the same place on another number of ranks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from lightning_coll.engines.data.loader_sources import DealtLoader
from lightning_coll.engines.data.source import Source

BEFORE, WITHIN, AFTER = "before", "within", "after"

Shares = list[list[int] | None]
"""For each loader that we deal to the ranks: the items in a batch, and its shift. None for the other loaders."""


@dataclass(frozen=True, kw_only=True)
class Position:
    """A point at which no gradients are pending. Batches are counted per rank."""

    epoch: int
    stage: str = BEFORE
    """Whether the epoch's start hooks are still to run, its batches are under way, or its end hooks have run."""
    done: int = 0
    """Batches trained in this epoch."""
    taken: int = 0
    """Batches taken from the loaders: more than ``done`` if ``training_step`` takes a ``dataloader_iter``."""
    last: bool = False
    """Whether the epoch has no further batch."""
    unfinished: bool = False
    """Whether what follows a batch (validation, plateau schedulers) is still to run for the last one done."""
    validated: int = -1
    """The count of batches at the epoch's latest validation. Beyond ``done``, it ran between two optimizer steps."""
    total: int = 0
    """Batches trained in all epochs."""
    logger_step: int = 0

    def next_epoch(self) -> "Position":
        return Position(epoch=self.epoch + 1, total=self.total, logger_step=self.logger_step)

    def moved_to(self, done: int) -> "Position":
        return replace(self, done=done, taken=done, validated=done if self.validated >= self.done else -1)


def shares_of(sources: Sequence[Source]) -> Shares:
    return [
        [source.order.items_per_batch, source.shift] if isinstance(source, DealtLoader) else None for source in sources
    ]


def carry_over(taken: int, old_world: int, old_shares: Shares, sources: Sequence[Any], window: int) -> int:
    """The count of batches, in whole windows, at which this run stands where the earlier one had taken ``taken``.

    Dealt loaders are shifted by the remainder, so that they go on with the first sample not yet seen.
    """
    world = sources[0].plan.world
    seen = {
        source: old[1] + taken * old_world * old[0]
        for source, old in zip(sources, old_shares, strict=True)
        if old is not None and isinstance(source, DealtLoader)
    }
    counts = [items // (world * source.order.items_per_batch) for source, items in seen.items()]
    if len(seen) < len(sources):
        counts.append(taken * old_world // world)
    count = min(counts) // window * window
    for source, items in seen.items():
        source.shift = items - count * world * source.order.items_per_batch
    return count

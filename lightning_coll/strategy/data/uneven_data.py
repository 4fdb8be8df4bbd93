"""What the Trainer needs when ranks have unequal numbers of training batches."""

import math
from collections.abc import Container
from typing import Any

import torch

from lightning_coll.engines.data.rounds import Round, WhenDry
from lightning_coll.engines.parallel.local_sgd import site_channels
from lightning_coll.strategy import lightning_names as names
from lightning_coll.strategy.context import RunContext
from lightning_coll.strategy.data.training_loop import takes_iterator
from lightning_coll.strategy.patches import Patches


def when_dry(context: RunContext) -> WhenDry:
    if context.options.uneven_data == "stop":
        return WhenDry.STOP
    is_local = context.options.grad_sync == "local_sgd"
    if takes_iterator(context.trainer):  # it may mix a stand-in with real batches, in one loss
        return WhenDry.STOP_FOR_ITERATOR if is_local else WhenDry.BORROW_FOR_ITERATOR
    return WhenDry.REPEAT if is_local else WhenDry.BORROW


def may_lose_a_rank(context: RunContext) -> bool:
    """Whether a checkpoint may have to be written without one rank's place in its data."""
    savers = context.trainer.checkpoint_callbacks
    return context.world_size > 1 and any(getattr(saver, "rescue_timeout_s", None) for saver in savers)


def accept_any_lengths(context: RunContext, patches: Patches) -> None:
    """Lightning sums each loader's length, on the ranks where it has one, and refuses a rank whose length is 0.

    A sum that is neither zero nor positive passes its checks. The agreed length of the epoch gets them again.
    """
    if context.options.uneven_data == "use_all" and not patches:
        patches.set(context.trainer.strategy, "reduce", _unknown)


def _unknown(*_: Any, **__: Any) -> torch.Tensor:
    return torch.tensor(math.nan, device="cpu")


class ShortSteps:
    """Counts the real batches of each step, over the ranks that average their gradients together."""

    def __init__(self, context: RunContext) -> None:
        self._trainer, options = context.trainer, context.options
        peers = site_channels(options.sites or ())[1].ranks if options.grad_sync == "local_sgd" else None
        self._peers: Container[int] = range(context.world_size) if peers is None else frozenset(peers)
        self._size = context.world_size if peers is None else len(peers)
        self._full = options.micro_batches_per_step if peers is None else None
        self._step, self._missing = -1, 0

    def count(self, now: Round) -> int | None:
        """For each round from the first uneven one on: the batches of the step that it ends, if that is short."""
        trainer = self._trainer
        is_manual = not trainer.lightning_module.automatic_optimization
        window = 1 if is_manual else trainer.accumulate_grad_batches
        before = (names.batches_begun(trainer) - 1) % window
        if (step := trainer.fit_loop.total_batch_idx - before) != self._step:
            self._step, self._missing = step, 0
        if now.ranks is not None:
            self._missing += self._size - sum(rank in self._peers for rank in now.ranks)
        count = (before + 1) * self._size - self._missing
        is_open = not is_manual and names.is_accumulating(trainer)
        return None if is_open or count == (self._full or window * self._size) else count

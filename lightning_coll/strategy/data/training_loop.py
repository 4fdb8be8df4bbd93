"""Makes the fit loop take its batches from an `EpochBatchIterator`, whose length may differ from epoch to epoch."""

import inspect
import math
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader
from torch.utils._pytree import tree_unflatten

from lightning_coll.engines.data.batch_iterator import EpochBatchIterator
from lightning_coll.engines.data.iterable_seeding import without_streams
from lightning_coll.engines.data.step_rounds import StepRounds
from lightning_coll.strategy import lightning_names as names
from lightning_coll.strategy.lightning_subclasses import CombinedLoaderBase


class ResumableCombinedLoader(CombinedLoaderBase):
    """Lightning iterates it while setting up, which loads nothing."""

    batches: EpochBatchIterator
    rounds: EpochBatchIterator | StepRounds
    """What the loop reads: ``batches`` itself, unless ranks idle in each step."""

    fetcher: Any

    def __reduce__(self) -> tuple:
        return CombinedLoader, ([],)  # it is under way, and a copy of the Trainer has no use for it

    def __iter__(self) -> "ResumableCombinedLoader":
        return self

    def __len__(self) -> int:
        if self.rounds.length is None:
            raise TypeError("the training data has no length")
        return self.rounds.length

    def __next__(self) -> tuple[Any, int, int]:
        batches = next(self.rounds)
        if self.rounds.ended_early:  # so that Lightning takes it for the last, and steps
            self.fetcher.length = self.rounds.read
        return tree_unflatten(batches, names.loader_spec(self)), self.rounds.read - 1, 0

    def taken_after(self, rounds: int) -> int:
        """How many batches every rank has used up after so many rounds."""
        plan = self.batches.sources[0].plan
        return plan.first(rounds) // plan.world

    def saved_states(self) -> list[dict[str, Any]]:
        pairs = zip(self.batches.sources, self.batches.states(None), strict=True)
        states: list[Any] = [state and state["loader"] for source, state in pairs if source.saves_itself]
        return [] if None in states else list(map(without_streams, states))


class EpochLength:
    """Tells the loop each epoch's length, and keeps what hooks add to it, as ``StochasticWeightAveraging`` does."""

    def __init__(self, told: float = math.inf) -> None:
        self._told, self._added = told, 0

    def tell(self, trainer: Trainer, length: int | None, unit: int) -> None:
        """A fraction of ``length`` in ``val_check_interval`` is rounded down to ``unit``s."""
        if math.isfinite(change := trainer.fit_loop.max_batches - self._told):
            self._added += int(change)
        self._told = trainer.fit_loop.max_batches = math.inf if length is None else max(length + self._added, 0)
        interval = getattr(trainer, "val_check_interval", None)  # absent if it is a time
        if length and isinstance(interval, float):
            trainer.val_check_batch = max(1, int(length // unit * interval)) * unit


def takes_iterator(trainer: Trainer) -> bool:
    return "dataloader_iter" in inspect.signature(trainer.lightning_module.training_step).parameters


def end_short_epoch(trainer: Trainer, batches: EpochBatchIterator | StepRounds) -> None:
    """Lightning validates and steps the epoch's schedulers at the batch that it expects to be the last.

    Where a loader's length was too high, that batch never comes. Reading ahead would tell, but data that is made from
    the model's latest weights would then be a step behind. If the last round has told, only the validation is left.
    """
    loop, done = trainer.fit_loop.epoch_loop, names.batches_begun(trainer)
    early = batches.ended_early
    if not done or batches.length is None or not (early or done == batches.length):
        return
    interval, given = trainer.val_check_batch, getattr(trainer, "val_check_interval", None)
    if isinstance(given, float):
        owed = early and interval and done % interval
    else:  # counted in batches, of which this epoch had too few for any validation
        owed = interval and done < interval and trainer.check_val_every_n_epoch is not None
    if owed:
        trainer.val_check_batch = 1
        try:
            owed = names.validation_is_due(trainer, names.fetcher(trainer.fit_loop))
        finally:
            trainer.val_check_batch = interval
    if owed:
        trainer.validating, first_loop_iter = True, names.first_loop_iter(trainer)
        names.logger_step.set(trainer, names.logger_step(trainer) - 1)  # that of the last batch's logged values
        try:
            loop.val_loop.run()
        finally:
            names.logger_step.set(trainer, names.logger_step(trainer) + 1)
        trainer.training = True
        names.first_loop_iter.set(trainer, first_loop_iter)
    if early and not names.at_last_batch(trainer):
        loop.batch_progress.is_last_batch = True
        loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)

"""The places in Lightning's loops that every rank reaches, whatever it logs and whichever callbacks it has."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_coll.strategy.internals.evaluation_loops import evaluation_loops
from lightning_coll.strategy.internals.module_hooks import Action, around_module_hooks
from lightning_coll.strategy.patches import Patches


def after_training_step(trainer: Trainer, patches: Patches, action: Action) -> None:
    """After the optimizer's step, before the ``on_train_batch_end`` hooks."""
    _before(patches, trainer.fit_loop.epoch_loop.batch_progress, "increment_processed", action)


def after_batch_hooks(trainer: Trainer, patches: Patches, action: Action) -> None:
    """In training and evaluation, before a step's values go to the loggers."""
    _before(patches, trainer._logger_connector, "on_batch_end", action)


def before_step_checkpoint(trainer: Trainer, patches: Patches, action: Action) -> None:
    """Among the ``on_train_batch_end`` hooks, when a ``ModelCheckpoint`` that is due reads the logged values."""

    def in_a_batch() -> None:
        if trainer.training and trainer._logger_connector._first_loop_iter is not None:
            action()

    for callback in trainer.checkpoint_callbacks:
        if isinstance(callback, ModelCheckpoint):
            _before(patches, callback, "_monitor_candidates", in_a_batch)


def around_epoch_hooks(trainer: Trainer, patches: Patches, at_start: Action, at_end: Action) -> None:
    """``at_start`` runs before an epoch's first batch; ``at_end`` before, between and after the hooks that end it.

    The module's own hook thus sees what callbacks logged, and ``ModelCheckpoint`` what the module logged.
    """
    around_module_hooks(trainer, patches, "_epoch_start", after=at_start)
    around_module_hooks(trainer, patches, "_epoch_end", before=at_end, after=at_end)
    _before(patches, trainer.fit_loop, "on_advance_end", at_end)
    _before(patches, trainer._logger_connector, "on_epoch_end", at_end)
    for loop in evaluation_loops(trainer):
        _before(patches, loop, "_store_dataloader_outputs", at_end)


def writes_this_step(trainer: Trainer) -> bool:
    """Whether the current training batch's values go to the loggers, on a rank that has any."""
    loop, every = trainer.fit_loop.epoch_loop, trainer.log_every_n_steps  # type: ignore[attr-defined]
    if loop._should_accumulate() and trainer.lightning_module.automatic_optimization:
        return False
    return every > 0 and (loop._batches_that_stepped + 1) % every == 0


def _before(patches: Patches, target: object, name: str, action: Action) -> None:
    def wrapper(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        action()
        return original(*args, **kwargs)

    patches.wrap(target, name, wrapper)

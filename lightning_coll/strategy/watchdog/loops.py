"""What the watchdog reads of Lightning's loops, and Lightning's own observer of child processes."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import Strategy

from lightning_coll.strategy import lightning_names as names
from lightning_coll.strategy.patches import Patches


def batches_done(trainer: Trainer) -> tuple[int, int]:
    """Training batches and evaluation batches, as counted by the loops. Safe on any thread."""
    training = trainer.fit_loop.epoch_loop
    evaluations = (training.val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop)
    return training.batch_progress.total.completed, sum(loop.batch_progress.total.completed for loop in evaluations)


def around_each_run(strategy: Strategy, wrapper: Callable[..., Any]) -> None:
    """Make each rank run ``fit`` and its like as ``wrapper(function, ...)``, which must be picklable.

    It returns after the last teardown hook. An exception passes it before Lightning's exception hooks and teardown.
    """
    launcher = strategy.launcher
    vars(launcher)["launch"] = partial(_launch, launcher, wrapper)


def _launch(launcher: Any, wrapper: Callable[..., Any], function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return type(launcher).launch(launcher, partial(wrapper, function), *args, **kwargs)


def before_launcher_kills(patches: Patches, action: Callable[[], None]) -> None:
    """When a child fails, the subprocess launcher kills every rank. Run ``action`` first, on the observer's thread."""

    def wrapper(original: Callable[[], None]) -> None:
        action()
        original()

    for thread in threading.enumerate():
        if isinstance(thread, names.ChildObserver):
            patches.wrap(thread, names.terminate_all.name, wrapper)

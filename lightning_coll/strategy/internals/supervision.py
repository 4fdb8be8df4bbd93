"""What the watchdog reads of Lightning's loops, and Lightning's own observer of child processes."""

import threading
from collections.abc import Callable

from lightning.fabric.strategies.launchers.subprocess_script import _ChildProcessObserver
from lightning.pytorch import Trainer

from lightning_coll.strategy.patches import Patches


def batches_done(trainer: Trainer) -> tuple[int, int]:
    """Training batches and evaluation batches, as counted by the loops. Safe on any thread."""
    training = trainer.fit_loop.epoch_loop
    evaluations = (training.val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop)
    return training.batch_progress.total.completed, sum(loop.batch_progress.total.completed for loop in evaluations)


def after_loops(trainer: Trainer, patches: Patches, action: Callable[[], object]) -> None:
    """Run ``action`` when this run's loops and their hooks have ended in good order, even if they had no batch."""

    def wrapper(original: Callable[[], object]) -> object:
        results = original()
        action()
        return results

    patches.wrap(trainer, "_run_stage", wrapper)


def before_launcher_kills(patches: Patches, action: Callable[[], None]) -> None:
    """When a child fails, the subprocess launcher kills every rank. Run ``action`` first, on the observer's thread."""

    def wrapper(original: Callable[[], None]) -> None:
        action()
        original()

    for thread in threading.enumerate():
        if isinstance(thread, _ChildProcessObserver):
            patches.wrap(thread, "_terminate_all", wrapper)

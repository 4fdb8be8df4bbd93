"""Follows the fit loop from one optimizer step to the next, and puts it back at such a point.

Lightning infers from its counters where a checkpoint was taken, and on that guess repeats or leaves out validation,
schedulers and the rest of an epoch. We set the counters from a `Position` and start the loop as one that never stopped.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loops import _Loop
from lightning.pytorch.loops.fit_loop import RestartStage
from torch import Tensor

from lightning_coll.engines.data.position import AFTER, BEFORE, WITHIN, Position
from lightning_coll.strategy.internals.module_hooks import around_module_hooks
from lightning_coll.strategy.internals.training_loop import batches_begun, data_epoch, epoch_is_whole
from lightning_coll.strategy.patches import Patches


class Listener(Protocol):
    position: Position | None

    def on_loops_loaded(self, state: dict[str, Any]) -> bool:
        """Lightning has loaded ``state``. Return whether to resume from ``position``."""

    def on_resume(self) -> dict[str, Tensor]:
        """Training is about to start. Return the ``callback_metrics`` that the earlier run had."""

    def on_first_epoch(self) -> None:
        """The last chance to change ``position``: the loaders exist and the start hooks of training have run."""

    def on_window_start(self) -> None:
        """The first batch since ``position`` is about to be fetched."""

    def on_window_end(self) -> None:
        """``position`` has moved to the end of the present batch."""

    def on_batches_end(self, whole: bool) -> None:
        """The epoch's end hooks are next, even if ``max_steps`` or ``should_stop`` has kept it from being whole."""

    def stepped_by_hand(self) -> bool:
        """Under manual optimization: whether an optimizer has stepped since ``position``."""


class LoopFollower:
    """Keeps ``listener.position`` at the latest point from which the run can go on exactly."""

    def __init__(self, trainer: Trainer, patches: Patches, listener: Listener) -> None:
        self._trainer, self._listener = trainer, listener
        self._fit = fit = trainer.fit_loop
        self._epoch = epoch = fit.epoch_loop
        self._resuming = False  # from loading until the first epoch starts
        self._mid_epoch = False  # from there until the batches of an epoch that was under way go on
        self._start_epoch_here()
        patches.wrap(fit, "load_state_dict", self._load)
        patches.wrap(fit, "run", self._run)
        patches.wrap(fit, "reset", self._start_fit)
        patches.wrap(fit, "on_advance_start", self._start_epoch)
        patches.wrap(epoch, "reset", self._reset_counters)
        patches.wrap(epoch, "on_run_start", self._start_batches)
        patches.wrap(epoch, "advance", self._start_batch)
        patches.wrap(epoch, "update_lr_schedulers", self._after_schedulers)
        patches.wrap(epoch, "_should_check_val_fx", self._validation_is_due)
        patches.wrap(epoch.val_loop, "_on_evaluation_end", self._end_validation)
        patches.wrap(epoch, "run", self._run_batches)
        patches.wrap(fit, "on_advance_end", self._end_epoch)
        around_module_hooks(trainer, patches, ".on_train_epoch_end", before=self._before_end_hook)

    @property
    def _at(self) -> Position:
        assert self._listener.position is not None
        return self._listener.position

    def _move(self, **changes: Any) -> None:
        self._listener.position = replace(self._at, **changes)

    def _start_epoch_here(self) -> None:
        total, step = self._epoch.batch_progress.total.ready, self._epoch._batches_that_stepped
        self._listener.position = Position(epoch=data_epoch(self._trainer), total=total, logger_step=step)

    # Going back

    def _load(self, original: Callable[..., None], state: dict[str, Any], *args: Any) -> None:
        original(state, *args)
        self._resuming = self._listener.on_loops_loaded(state)
        if self._resuming:
            self._set_counters()

    def _set_counters(self) -> None:
        at, batches = self._at, self._epoch.batch_progress
        ended = at.epoch + (at.stage == AFTER)
        begun = ended + (at.stage == WITHIN)
        for tracker in (self._fit.epoch_progress.total, self._fit.epoch_progress.current):
            vars(tracker).update(ready=begun, started=begun, processed=ended, completed=ended)
        for tracker, count in ((batches.total, at.total), (batches.current, at.done)):
            vars(tracker).update(ready=count, started=count, processed=count, completed=count)
        batches.is_last_batch = at.last
        self._epoch._batches_that_stepped = at.logger_step

    def _run(self, original: Callable[[], None]) -> None:
        if self._resuming:
            self._trainer._logger_connector._callback_metrics.update(self._listener.on_resume())
            for callback in self._trainer.checkpoint_callbacks:
                if isinstance(callback, ModelCheckpoint) and callback._every_n_train_steps:
                    callback._last_global_step_saved = self._trainer.global_step  # else the next batch saves it again
            if self._at.stage == AFTER:
                if self._at.last:  # Lightning steps plateau schedulers after the hook in which checkpoints are saved
                    self._fit.epoch_progress.current.completed -= 1
                    self._epoch.update_lr_schedulers("epoch", update_plateau_schedulers=True)
                self._listener.position = self._at.next_epoch()
                self._set_counters()
        original()

    def _start_fit(self, original: Callable[[], None]) -> None:
        if self._resuming:
            _Loop.restarting.fset(self._fit, False)  # type: ignore[attr-defined]
            self._fit._loaded_from_state_dict = False
        original()
        if self._resuming and self._at.stage == WITHIN:
            self._fit._restart_stage = RestartStage.RESTARTED_MID_EPOCH  # leaves out the epoch's start hooks

    def _start_epoch(self, original: Callable[[], None]) -> None:
        if self._resuming:
            self._hand_over()
        else:
            self._start_epoch_here()
        original()
        self._move(stage=WITHIN)
        if self._resuming:  # a start hook has run the learning-rate finder, which ends by loading a checkpoint
            self._hand_over()

    def _hand_over(self) -> None:
        self._listener.on_first_epoch()
        self._set_counters()
        self._resuming, self._mid_epoch = False, self._at.stage == WITHIN

    def _reset_counters(self, original: Callable[[], None]) -> None:
        if not self._mid_epoch:
            original()

    def _start_batches(self, original: Callable[[Any], None], fetcher: Any) -> None:
        original(fetcher)
        mid_epoch, self._mid_epoch = self._mid_epoch, False
        if not mid_epoch:
            return
        bar = self._trainer.progress_bar_callback
        if bar is not None and self._fit.restarted_mid_epoch and bar.total_train_batches == self._fit.max_batches:
            bar.on_train_epoch_start(self._trainer, self._trainer.lightning_module)  # else it shows no epoch or total
        if not self._at.last and self._at.done and (fetcher.done or self._at.done >= self._fit.max_batches):
            # What was left of the epoch makes no batch on this world size, so the last one done was the last.
            done = min(self._at.done, self._fit.max_batches)
            step = self._at.logger_step - (not self._at.unfinished)
            self._move(done=done, last=True, unfinished=True, validated=-1, logger_step=step)
            self._set_counters()
            self._epoch.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        if self._at.unfinished:
            self._epoch.on_advance_end(fetcher)

    def _validation_is_due(self, original: Callable[[Any], bool], fetcher: Any) -> bool:
        return batches_begun(self._trainer) > self._at.validated and original(fetcher)

    # Following

    def _start_batch(self, original: Callable[[Any], None], fetcher: Any) -> None:
        if batches_begun(self._trainer) == self._at.done:
            self._listener.on_window_start()
        original(fetcher)

    def _after_schedulers(self, original: Callable[..., None], interval: str, update_plateau_schedulers: bool) -> None:
        original(interval, update_plateau_schedulers=update_plateau_schedulers)
        if interval != "step":
            return
        begun = batches_begun(self._trainer)
        if update_plateau_schedulers:
            if begun == self._at.done:
                self._move(unfinished=False, logger_step=self._epoch._batches_that_stepped + 1)
        elif self._window_is_closed():
            fetcher: Any = self._fit._data_fetcher
            self._move(
                done=begun,
                taken=fetcher.fetched - len(getattr(fetcher, "batches", ())),
                last=epoch_is_whole(self._trainer),
                unfinished=True,
                total=self._epoch.batch_progress.total.ready,
                logger_step=self._epoch._batches_that_stepped,
            )
            self._listener.on_window_end()

    def _window_is_closed(self) -> bool:
        if self._trainer.lightning_module.automatic_optimization:
            return not self._epoch._should_accumulate()
        return self._listener.stepped_by_hand() or self._epoch._num_ready_batches_reached()

    def _end_validation(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if not self._trainer.sanity_checking:
            self._move(validated=batches_begun(self._trainer))
        original(*args, **kwargs)

    def _run_batches(self, original: Callable[[Any], None], fetcher: Any) -> None:
        original(fetcher)
        self._listener.on_batches_end(epoch_is_whole(self._trainer))

    def _end_epoch(self, original: Callable[[], None]) -> None:
        if epoch_is_whole(self._trainer):
            total, step = self._epoch.batch_progress.total.ready, self._epoch._batches_that_stepped
            last = self._epoch._num_ready_batches_reached()  # False if the data ended before its length
            self._move(stage=WITHIN if last else AFTER, last=last, unfinished=False, total=total, logger_step=step)
            self._listener.on_window_end()
        original()
        if self._at.stage == AFTER:
            self._listener.position = self._at.next_epoch()

    def _before_end_hook(self) -> None:
        # Plain callbacks come before the module here. If one of them saves, the resumed run owes the module its hook.
        if self._at.last:
            self._move(stage=AFTER)


def fit_loop_state(checkpoint: dict[str, Any]) -> dict[str, Any] | None:
    """The part of ``checkpoint`` that the fit loop will be given."""
    return checkpoint.get("loops", {}).get("fit_loop")


def guess_position(state: dict[str, Any], window: int) -> Position:
    """Where a checkpoint of another strategy was taken, as far as its counters tell."""
    epochs, batches = state["epoch_progress"]["current"], state["epoch_loop.batch_progress"]
    processed, last = batches["current"]["processed"], batches["is_last_batch"]
    step = state.get("epoch_loop.state_dict", {}).get("_batches_that_stepped", 0)
    total = batches["total"]["processed"]
    within = epochs["started"] > epochs["processed"]
    if not within and (last or not processed or epochs["ready"] > epochs["started"]):
        stage = AFTER if epochs["processed"] > epochs["completed"] else BEFORE
        epoch = epochs["processed"] - (stage == AFTER)  # the metrics for plateau schedulers are lost: ``last`` is off
        return Position(epoch=epoch, stage=stage, total=total, logger_step=step)
    last &= batches["current"]["ready"] == processed
    done = processed if last else processed // window * window
    in_batch = batches["current"]["completed"] < processed
    return Position(
        epoch=epochs["processed"] - (not within),
        stage=WITHIN,
        done=done,
        taken=done,
        last=last,
        unfinished=within and 0 < done == processed,
        validated=-1 if in_batch or not processed else processed,
        total=total - (processed - done),
        logger_step=step,
    )


def saved_loader_states(state: dict[str, Any]) -> list[Any]:
    """Rank 0's states of the stateful loaders, as Lightning saves them."""
    return state.get("state_dict", {}).get("combined_loader", [])


def metrics_so_far(trainer: Trainer, alone: bool) -> dict[str, Tensor]:
    """``callback_metrics``. Bringing them up to date may take a collective, which a rank that is ``alone`` cannot."""
    return trainer.callback_metrics if trainer.training and not alone else trainer._logger_connector._callback_metrics

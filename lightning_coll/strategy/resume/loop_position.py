"""Follows the fit loop from one optimizer step to the next, and puts it back at such a point.

Lightning infers from its counters where a checkpoint was taken, and on that guess repeats or leaves out validation,
schedulers and the rest of an epoch. We set the counters from a `Position` and start the loop as one that never stopped.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from lightning_coll.engines.resume.position import AFTER, WITHIN, Position
from lightning_coll.strategy import lightning_names as names
from lightning_coll.strategy.loop_events import LoopEvents, Order
from lightning_coll.strategy.resume.snapshot import Snapshot


class PositionTracker:
    """Keeps ``at`` at the latest point from which the run can go on exactly, and ``snapshot`` in step with it.

    ``on_move`` is called when ``at`` has moved to the end of the present batch, before the snapshot follows.
    """

    def __init__(self, events: LoopEvents, snapshot: Snapshot, on_move: Callable[[], None]) -> None:
        self._trainer, self._snapshot, self._on_move = events.trainer, snapshot, on_move
        self._fit, self._epoch = events.trainer.fit_loop, events.trainer.fit_loop.epoch_loop
        self.mid_epoch = False
        """Set in a resumed run, until the batches of an epoch that was under way go on."""
        self.start_epoch()
        events.epoch_reset.around(Order.RESUME, lambda reset: self.mid_epoch or reset())
        events.epoch_fetcher_start.after(Order.RESUME, self._go_on_mid_epoch)
        events.batch.before(Order.RESUME, self._start_batch)
        events.step_schedulers.around(Order.RESUME, self._after_schedulers)
        events.validation_is_due.around(Order.RESUME, self._validation_is_due)
        events.validation_end_hooks.before(Order.RESUME, self._end_validation)
        events.epoch_end_hooks.around(Order.RESUME, self._end_epoch)
        events.around_module_hooks(Order.RESUME, ".on_train_epoch_end", before=self._before_end_hook)

    def move(self, **changes: Any) -> None:
        self.at: Position = Position(**vars(self.at) | changes)  # twice in each step, and ``replace`` is slow

    # Going back

    def go_to(self, at: Position) -> None:
        """Set Lightning's counters too."""
        self.at, batches = at, self._epoch.batch_progress
        ended = at.epoch + (at.stage == AFTER)
        begun = ended + (at.stage == WITHIN)
        for tracker in (self._fit.epoch_progress.total, self._fit.epoch_progress.current):
            vars(tracker).update(ready=begun, started=begun, processed=ended, completed=ended)
        for tracker, count in ((batches.total, at.total), (batches.current, at.done)):
            vars(tracker).update(ready=count, started=count, processed=count, completed=count)
        batches.is_last_batch = at.last
        names.logger_step.set(self._trainer, at.logger_step)

    @contextmanager
    def visiting(self, at: Position) -> Iterator[None]:
        """Within the block, Lightning's counters are those of ``at``."""
        batches, epochs = self._epoch.batch_progress, self._fit.epoch_progress
        trackers = batches, batches.total, batches.current, epochs.total, epochs.current
        now, counts, step = self.at, [vars(tracker).copy() for tracker in trackers], names.logger_step(self._trainer)
        self.go_to(at)
        try:
            yield
        finally:
            self.at = now
            names.logger_step.set(self._trainer, step)
            for tracker, count in zip(trackers, counts, strict=True):
                vars(tracker).update(count)

    def _go_on_mid_epoch(self) -> None:
        if not self.mid_epoch:
            return
        self.mid_epoch, at, fetcher, length = False, self.at, names.fetcher(self._fit), self._fit.max_batches
        bar = self._trainer.progress_bar_callback
        if bar is not None and self._fit.restarted_mid_epoch and bar.total_train_batches == length:
            bar.on_train_epoch_start(self._trainer, self._trainer.lightning_module)  # else it shows no epoch or total
        if not at.last and at.done and (fetcher.done or at.done >= length):
            # What was left of the epoch makes no batch on this world size, so the last one done was the last.
            done, step = int(min(at.done, length)), at.logger_step - (not at.unfinished)
            self.go_to(replace(at, done=done, last=True, unfinished=True, validated=-1, logger_step=step))
            self._epoch.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        if self.at.unfinished:
            self._epoch.on_advance_end(fetcher)

    def _validation_is_due(self, is_due: Callable[[Any], bool], fetcher: Any) -> bool:
        return names.batches_begun(self._trainer) > self.at.validated and is_due(fetcher)

    # Following

    def start_epoch(self) -> None:
        self.at = Position(epoch=names.data_epoch(self._trainer), **self._counts())

    def _counts(self) -> dict[str, Any]:
        return {"total": self._epoch.batch_progress.total.ready, "logger_step": names.logger_step(self._trainer)}

    def _start_batch(self) -> None:
        if names.batches_begun(self._trainer) == self.at.done:
            self._snapshot.start_window()

    def _after_schedulers(self, step: Callable[..., None], interval: str, update_plateau_schedulers: bool) -> None:
        step(interval, update_plateau_schedulers=update_plateau_schedulers)
        if interval != "step":
            return
        begun = names.batches_begun(self._trainer)
        if update_plateau_schedulers:
            if begun == self.at.done:
                self.move(unfinished=False, logger_step=names.logger_step(self._trainer) + 1)
        elif self._window_is_closed():
            fetcher = names.fetcher(self._fit)
            taken = names.combined_loader(self._fit).taken_after(fetcher.fetched - len(getattr(fetcher, "batches", ())))
            self._end_window(done=begun, taken=taken, last=names.epoch_is_whole(self._trainer), unfinished=True)

    def _window_is_closed(self) -> bool:
        if self._trainer.lightning_module.automatic_optimization:
            return not names.is_accumulating(self._trainer)
        return self._snapshot.has_stepped() or names.at_last_batch(self._trainer)

    def _end_window(self, **changes: Any) -> None:
        self.move(**changes, **self._counts())
        self._on_move()
        self._snapshot.end_window()

    def _end_validation(self) -> None:
        if not self._trainer.sanity_checking:
            self.move(validated=names.batches_begun(self._trainer))

    def _end_epoch(self, hooks: Callable[[], None]) -> None:
        if names.epoch_is_whole(self._trainer):
            last = names.at_last_batch(self._trainer)  # False if the data ended before its length
            self._end_window(stage=WITHIN if last else AFTER, last=last, unfinished=False)
        hooks()
        if self.at.stage == AFTER:
            self.at = self.at.next_epoch()

    def _before_end_hook(self) -> None:
        # Checkpoint callbacks follow the module here.
        if self.at.last:
            self.move(stage=AFTER)

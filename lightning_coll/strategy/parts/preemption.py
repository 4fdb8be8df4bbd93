"""Signals become an agreed stop: all ranks leave the loops at the same point, save, and exit."""

import signal
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_coll.engines.checkpoints.requeue import requeue_job
from lightning_coll.engines.checkpoints.signals import StopSignals, exit_code
from lightning_coll.engines.checkpoints.weights import WeightMark
from lightning_coll.local.logs import get_logger
from lightning_coll.strategy.internals import signals as lightning
from lightning_coll.strategy.internals.checkpoints import resumes_from_last, save_for_stop, stop_saver
from lightning_coll.strategy.parts.part import Part

if TYPE_CHECKING:
    from lightning_coll.strategy.coll_strategy import CollStrategy

log = get_logger(__name__)

CONNECT_PATIENCE_S = 3.0
"""A signalled rank waits this long for the others to connect. They may have died of the same signal."""


class Preemption(Part):
    """Replaces Lightning's SIGTERM and requeue handling, and Ctrl-C."""

    def __init__(self, strategy: "CollStrategy") -> None:
        super().__init__(strategy)
        self.stopping = False
        """All ranks have agreed to stop, so that collectives still work while the exception travels."""
        self._signals: StopSignals | None = None
        self._connected = False
        self._frames = 0
        self._step = 0
        self._trained = False
        self._callbacks: list[Any] | None = None
        self._before_validation: WeightMark | None = None
        self._postponed = False

    # Catching signals

    def configure_launcher(self) -> None:
        lightning.forward_signals_to_ranks(self.strategy)

    def before_process_group(self) -> None:
        self.stopping = self._connected = self._trained = self._postponed = False
        lightning.disable_stock_handling(self.trainer, self.strategy.patches)
        self._signals = StopSignals(
            {signal.SIGTERM, signal.SIGINT, self._requeue_signal() or signal.SIGTERM},
            flag=self._request,
            notice=self._announce,
            before_exit=lambda: lightning.kill_children(self.strategy),
            patience_s=CONNECT_PATIENCE_S,
        )

    def after_process_group(self) -> None:
        assert self._signals is not None
        self._signals.patience_s = float("inf")
        self.strategy.control.stop_request = self.strategy.control.agreed_stop = 0
        self._connected = True
        for number in tuple(self._signals.received):
            self._request(number)

    def teardown(self) -> None:
        signals, self._signals, self._callbacks = self._signals, None, None
        if signals is None:
            return
        signals.close(exiting=self.stopping)
        if self._connected:
            self.strategy.control.stop_request = 0
        if not self.stopping and not self.trainer.interrupted:
            signals.pass_on()  # any came after the last agreement, and all is on disk

    def _requeue_signal(self) -> int | None:
        environment = self.strategy.cluster_environment
        requeues = isinstance(environment, SLURMEnvironment) and environment.auto_requeue
        return environment.requeue_signal if requeues else None  # type: ignore[union-attr]

    def _request(self, number: int) -> None:
        if self._connected:
            self.strategy.control.stop_request = number

    def _announce(self, number: int) -> None:
        again = " Press Ctrl-C again to stop at once, without saving." if number == signal.SIGINT else ""
        name = signal.Signals(number).name
        log.warning("Rank %d got %s. All ranks stop at the next step.%s", self.strategy.global_rank, name, again)

    # Agreeing

    def after_setup(self) -> None:
        trainer, patches = self.trainer, self.strategy.patches
        self._callbacks = trainer.callbacks  # type: ignore[attr-defined]
        patches.wrap(trainer.fit_loop.epoch_loop, "on_advance_end", self._after_batch)
        patches.wrap(trainer.fit_loop, "on_advance_end", self._after_epoch)
        patches.wrap(trainer.fit_loop, "on_run_end", self._after_training)
        patches.wrap(trainer.fit_loop.epoch_loop.val_loop, "run", self._validate)
        lightning.watch_evaluation(trainer, patches, self._before_evaluation_batch, self._end_of_batches)

    def on_train_start(self) -> None:
        self._trained = False
        self._step = self.trainer.global_step
        self._at_boundary(ask=True)

    def _end_of_batches(self) -> None:
        """Wait until no rank has an evaluation batch left, answering the votes that the others make before theirs."""
        while self._vote_in_evaluation(busy=False):
            pass

    def _validate(self, original: Callable[[], Any]) -> Any:
        if self._has_work_to_save() and (stop_saver(self.trainer) or self._requeue_signal()):
            self.strategy.gradients.finish_weights()
            self._before_validation = WeightMark(self.trainer.lightning_module)
        try:
            return original()
        finally:
            self._before_validation, self._postponed = None, False

    def _before_evaluation_batch(self) -> None:
        self._vote_in_evaluation(busy=True)

    def _vote_in_evaluation(self, busy: bool) -> bool:
        control = self.strategy.control
        # Where ranks go in rounds, the round's own vote has carried the requests, and all end together.
        any_busy = not self.strategy.evaluation.in_step and control.vote("the next evaluation batch", [busy])[0]
        if control.agreed_stop and not self._must_finish_validation():
            self._stop()
        return bool(any_busy)

    def _must_finish_validation(self) -> bool:
        """Weight averaging swaps other weights in to validate them. A save now would resume with the wrong ones."""
        if self._before_validation is not None and not self._postponed:
            changed = self._before_validation.has_changed()
            self._postponed = any(self.strategy.control.vote("the stop in validation", [changed]))
            if self._postponed and self.strategy.is_global_zero:
                log.warning("This validation runs on other weights than training does. The stop waits for its end.")
        return self._postponed

    def _after_batch(self, original: Callable[..., None], *args: Any) -> None:
        self._trained = True
        original(*args)
        trainer = self.trainer
        if lightning.is_accumulating(trainer):
            return
        # Under manual optimization, a batch with no optimizer step may have left gradients for the next one.
        step, self._step = self._step, trainer.global_step
        if step == self._step != 0 and not trainer.lightning_module.automatic_optimization:
            return
        if not trainer.fit_loop.epoch_loop.done:  # else let the epoch's hooks run: no checkpoint holds its metrics
            self._at_boundary()

    def _after_epoch(self, original: Callable[[], None]) -> None:
        original()
        self._at_boundary()

    def _after_training(self, original: Callable[[], None]) -> None:
        self._at_boundary(ask=True)  # the last chance to save: the hooks that follow may replace the weights
        self._trained = False
        original()
        self._at_boundary(ask=True)

    def _at_boundary(self, ask: bool = False) -> None:
        control = self.strategy.control
        if ask or control.frames == self._frames:  # else a vote since the last boundary has carried the requests
            control.vote("the step boundary")
        self._frames = control.frames
        if control.agreed_stop:
            self._stop()

    # Stopping

    def _stop(self) -> NoReturn:
        strategy, trainer = self.strategy, self.trainer
        strategy.files.flush()  # a failed background write asks for a stop too, and raises here
        received = self._signals.received if self._signals else set()
        interrupted, requeue = strategy.control.vote(
            "the stop", [signal.SIGINT in received, self._requeue_signal() in received]
        )
        outcome = self._save(bool(requeue)) if self._has_work_to_save() else "There was no new training to save."
        if strategy.is_global_zero:
            log.warning("Stopped at step %d. %s", trainer.global_step, outcome)
        lightning.release_children(strategy)
        if requeue and not interrupted and strategy.is_global_zero:
            requeue_job()
        strategy.barrier("the stop")  # launchers kill all ranks when the first exits
        self.stopping = True
        if interrupted:
            raise SystemExit(exit_code(signal.SIGINT))
        lightning.mark_sigterm(trainer)
        raise SIGTERMException(exit_code(signal.SIGTERM))

    def _has_work_to_save(self) -> bool:
        # The learning-rate finder swaps the callbacks out while it trains weights that it will throw away.
        return self._trained and self.trainer.callbacks is self._callbacks  # type: ignore[attr-defined]

    def _save(self, requeue: bool) -> str:
        """Save, and say what came of it."""
        trainer, paths = self.trainer, []
        if saver := stop_saver(trainer):
            if (path := save_for_stop(saver, trainer)) is None:
                return "Nothing was saved."
            paths.append(path)
        if requeue and not (saver and resumes_from_last(saver)):
            paths.append(lightning.requeue_path(trainer))
            trainer.save_checkpoint(paths[-1], weights_only=False)
        return (
            f"Saved {' and '.join(paths)}." if paths else "Nothing was saved: only RankZeroCheckpoint saves on a stop."
        )

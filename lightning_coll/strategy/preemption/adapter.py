"""Signals become an agreed stop: all ranks leave the loops at the same point, save, and exit."""

import signal
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from lightning.pytorch.plugins.environments import LightningEnvironment, SLURMEnvironment

from lightning_coll.engines.preemption import submitit
from lightning_coll.engines.preemption.requeue import requeue_job
from lightning_coll.engines.preemption.signals import StopSignals, exit_code, stop_signals
from lightning_coll.process.logs import get_logger
from lightning_coll.process.placement import read_mpi_or_slurm
from lightning_coll.strategy import lightning_names as names
from lightning_coll.strategy import lightning_versions as versions
from lightning_coll.strategy.adapter import Adapter
from lightning_coll.strategy.context import RunContext
from lightning_coll.strategy.lightning_subclasses import CheckpointBase
from lightning_coll.strategy.loop_events import Order
from lightning_coll.strategy.preemption import launchers

log = get_logger(__name__)

CONNECT_PATIENCE_S = 3.0
"""A signalled rank waits this long for the others to connect. They may have died of the same signal."""


class PreemptionAdapter(Adapter):
    """Replaces Lightning's SIGTERM and requeue handling, and Ctrl-C."""

    def __init__(self, context: RunContext, flush_checkpoints: Callable[[], None]) -> None:
        super().__init__(context)
        self._flush_checkpoints = flush_checkpoints
        self._signals: StopSignals | None = None
        self._connected = False
        self._frames = 0
        self._step = 0
        self._trained = False
        self._callbacks: list[Any] | None = None

    # Catching signals

    def before_process_group(self) -> None:
        self.context.stopping = self._connected = self._trained = False
        # Lightning's handlers call collectives and save, and its per-batch broadcast makes the host wait for the GPU.
        names.received_sigterm.set(self.trainer, False)
        self.context.events.install_signal_handlers.skip()
        self.context.events.share_sigterm.skip()
        self._signals = StopSignals(
            stop_signals(self._requeue_signal()),
            flag=self._request,
            notice=self._announce,
            before_exit=lambda: launchers.kill_children(self.trainer.strategy),
            patience_s=CONNECT_PATIENCE_S,
        )

    def after_process_group(self) -> None:
        assert self._signals is not None
        self._signals.patience_s = float("inf")
        self.context.control.stop_request = self.context.control.agreed_stop = 0
        self._connected = True
        for number in tuple(self._signals.received):
            self._request(number)

    def teardown(self) -> None:
        signals, self._signals, self._callbacks = self._signals, None, None
        if signals is None:
            return
        signals.close(exiting=self.context.stopping)
        if self._connected:
            self.context.control.stop_request = 0
        if not self.context.stopping and not self.trainer.interrupted:
            signals.pass_on()  # any came after the last agreement, and all is on disk

    def seconds_since(self, number: int) -> float:
        """0 if that signal has not come."""
        now = time.monotonic()
        return now - (self._signals.first_seen.get(number, now) if self._signals else now)

    def _requeue_signal(self) -> int | None:
        return submitit.warning_signal() or launchers.requeue_signal(self.trainer)

    def _request(self, number: int) -> None:
        if self._connected:
            self.context.control.stop_request = number

    def _announce(self, number: int) -> None:
        again = " Press Ctrl-C again to stop at once, without saving." if number == signal.SIGINT else ""
        name = signal.Signals(number).name
        log.warning("Rank %d got %s. All ranks stop at the next step.%s", self.context.rank, name, again)

    # Agreeing

    def after_setup(self) -> None:
        events = self.context.events
        self._callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        events.batch_end.before(Order.PREEMPTION, partial(setattr, self, "_trained", True))
        events.batch_end.after(Order.PREEMPTION, self._after_batch)
        events.epoch_end_hooks.after(Order.PREEMPTION, self._at_boundary)
        events.train_end_hooks.before(Order.PREEMPTION, self._after_training)
        events.train_end_hooks.after(Order.PREEMPTION, partial(self._at_boundary, ask=True))

    def on_train_start(self) -> None:
        self._trained = False
        self._step = self.trainer.global_step
        if self._signals is not None:
            self._signals.hold_submitit()  # no sooner: there was nothing to save, and set-up can outlast the warning
        self._at_boundary(ask=True)

    def _after_batch(self) -> None:
        trainer = self.trainer
        if names.is_accumulating(trainer):
            return
        # Under manual optimization, a batch with no optimizer step may have left gradients for the next one.
        step, self._step = self._step, trainer.global_step
        if step == self._step != 0 and not trainer.lightning_module.automatic_optimization:
            return
        if not trainer.fit_loop.epoch_loop.done:  # else let the epoch's hooks run: no checkpoint holds its metrics
            self._at_boundary()

    def _after_training(self) -> None:
        self._at_boundary(ask=True)  # the last chance to save: the hooks that follow may replace the weights
        self._trained = False

    def _at_boundary(self, ask: bool = False) -> None:
        control = self.context.control
        if ask or control.frames == self._frames:  # else a message since the last boundary has carried the requests
            control.all_max("the step boundary")
        self._frames = control.frames
        if control.agreed_stop:
            self.stop()

    # Stopping

    def stop(self) -> NoReturn:
        """Save and exit. All ranks must call it at the same point."""
        context, trainer = self.context, self.trainer
        self._flush_checkpoints()  # a failed background write asks for a stop too, and raises here
        received = self._signals.received if self._signals else set()
        interrupted, warned = context.control.all_max(
            "the stop", [signal.SIGINT in received, self._requeue_signal() in received]
        )
        for logger in trainer.loggers if warned else ():
            # As after Lightning's own requeue. For the exception that follows, it would say "failed".
            context.patches.wrap(logger, "finalize", lambda finalize, status: finalize("finished"))
        uploads: list[Callable[[], None]] = []
        outcome = self._save(bool(warned), uploads)
        self._flush_checkpoints()  # AsyncCheckpointIO has returned before the write
        if context.rank == 0:
            log.warning("Stopped at step %d. %s", trainer.global_step, outcome)
        launchers.release_children(trainer.strategy)
        submitit_exit = self._requeue() if warned and not interrupted and context.rank == 0 else None
        for upload in uploads:  # last, since a logger's upload can outlast the grace period
            upload()
        trainer.strategy.barrier("the stop")  # launchers kill all ranks when the first exits
        context.stopping = True
        if interrupted:
            raise SystemExit(exit_code(signal.SIGINT))
        names.received_sigterm.set(trainer, True)  # no sooner: the loops raise when they see it
        raise submitit_exit or versions.sigterm_exception()

    def _requeue(self) -> BaseException | None:
        """Have the job run again. Returns the exception with which submitit wants it to end."""
        outside = read_mpi_or_slurm()
        if self._signals is not None and submitit.warning_signal():
            try:
                self._signals.release()
            except BaseException as exception:
                return exception
        elif not self._would_resume_from_last() and not SLURMEnvironment.detect():
            log.warning(
                "The job is not requeued, since it would start afresh. Use RankZeroCheckpoint and ckpt_path='last'."
            )
        elif outside and outside.world_size > 1 and self._is_one_task():
            log.warning("The job is not requeued, since its other tasks train apart and may not have saved yet.")
        else:
            requeue_job()
        return None

    def _is_one_task(self) -> bool:
        return isinstance(names.environment(self.trainer), LightningEnvironment) and self.trainer.num_nodes == 1

    def _would_resume_from_last(self) -> bool:
        saver = self.saver()
        return saver is not None and saver.resumed_last

    def saver(self) -> CheckpointBase | None:
        """The one ``RankZeroCheckpoint`` that saves on a stop or a failure."""
        callbacks = [] if self.trainer.fast_dev_run else self.trainer.checkpoint_callbacks  # type: ignore[attr-defined]
        savers = [callback for callback in callbacks if isinstance(callback, CheckpointBase)]
        return min(savers, key=lambda one: (one.save_weights_only, not one.save_last), default=None)

    def would_save(self) -> bool:
        """Whether a stop would write a checkpoint now."""
        return self._has_work_to_save() and bool(self.saver() or self._requeue_signal())

    def _has_work_to_save(self) -> bool:
        # The learning-rate finder swaps the callbacks out while it trains weights that it will throw away.
        return self._trained and self.trainer.callbacks is self._callbacks  # type: ignore[attr-defined]

    def _save(self, requeue: bool, uploads: list[Callable[[], None]]) -> str:
        """Save, and say what came of it."""
        if not self._has_work_to_save():
            return "There was no new training to save."
        trainer, paths = self.trainer, []
        if saver := self.saver():
            if (path := saver.save_for_stop(trainer, uploads)) is None:
                return "Nothing was saved."
            paths.append(path)
        if requeue and not self._would_resume_from_last():
            paths.append(names.requeue_path(trainer, trainer.default_root_dir))  # Lightning looks there by itself
            trainer.save_checkpoint(paths[-1], weights_only=False)
        return (
            f"Saved {' and '.join(paths)}." if paths else "Nothing was saved: only RankZeroCheckpoint saves on a stop."
        )

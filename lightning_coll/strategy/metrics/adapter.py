"""Exact reductions behind ``self.log``, ``self.all_gather`` and ``strategy.reduce``.

``self.log`` itself never communicates. Ranks reduce what they have logged at points that all of them reach, so it
does not matter which rank logs which key, or in what order.
"""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor

from lightning_coll.comm.groups import Group, groups
from lightning_coll.engines.metrics import tensors
from lightning_coll.engines.metrics.store_barrier import TrainingBarrier, propose_barrier_id
from lightning_coll.process.call_site import outwards, user_line_among
from lightning_coll.process.eager import skip_frame
from lightning_coll.process.logs import get_logger
from lightning_coll.process.packages import source_name
from lightning_coll.strategy import lightning_names as names
from lightning_coll.strategy.adapter import Adapter
from lightning_coll.strategy.context import RunContext
from lightning_coll.strategy.loop_events import Order
from lightning_coll.strategy.metrics.evaluation import Evaluation
from lightning_coll.strategy.metrics.logged_values import LoggedValues
from lightning_coll.strategy.metrics.monitors import Monitors
from lightning_coll.strategy.metrics.should_stop import ShouldStop
from lightning_coll.strategy.metrics.stand_ins import StandIns
from lightning_coll.strategy.metrics.step_plan import Point, StepPlan

log = get_logger(__name__)

READ_PATIENCE_S = 60.0
"""A read within a step gives up on a rank that has neither read nor gone past after this long."""

_END_OF_BATCH = "the end of the training batch"
_BELOW_THE_READER = ("lightning_coll.strategy", "lightning.pytorch.trainer", "torch._dynamo")


class MetricsAdapter(Adapter):
    """Decides when logged values are reduced."""

    _first_batch = True
    _has_logger = False
    _points_passed = 0

    def __init__(
        self,
        context: RunContext,
        evaluation: Evaluation,
        is_stand_in: Callable[[], bool],
        real_ranks: Callable[[], Sequence[int] | None],
    ) -> None:
        super().__init__(context)
        self._evaluation, self._is_stand_in, self._real_ranks = evaluation, is_stand_in, real_ranks
        self._lone_readers: set[str] = set()
        self._reset()

    def _reset(self) -> None:
        self._values: dict[int, LoggedValues] = {}  # by the id of each loop's results
        self._monitors, self._stop = Monitors(self.context, self._group), ShouldStop(self.context)
        self._barrier: TrainingBarrier | None = None
        self._plan = StepPlan(list)
        self._stand_ins: StandIns | None = None

    def _group(self) -> Group:
        """On the world's channel, values would queue behind the weights, and hold up the next forward pass."""
        return groups.side("logged values") if self.options.overlap_param_gather else groups.world

    def reduce(self, tensor: Any, group: Any, reduce_op: Any) -> Any:
        if not isinstance(tensor, Tensor) or self._alone("strategy.reduce"):
            return tensor
        return tensors.reduce(tensor, group, reduce_op)

    def all_gather(self, tensor: Tensor, group: Any, sync_grads: bool) -> Tensor:
        if self._alone("self.all_gather"):
            return tensor.unsqueeze(0) if dist.is_initialized() else tensor
        return tensors.all_gather(tensor, group, sync_grads)

    def _alone(self, call: str) -> bool:
        if dist.is_initialized() and self.context.failing:
            log.warning("Rank %d is failing, so %s gives its own value only.", self.context.rank, call)
            return True
        return not dist.is_initialized()

    # Start and end

    def before_process_group(self) -> None:
        # Our gather is a graph break, which torch 2.12 cannot make in a frame that has read ``group.WORLD``.
        skip_frame(LightningModule.all_gather)

    def before_setup(self) -> None:
        trainer, events, control = self.trainer, self.context.events, self.context.control
        self._group()  # opened while all ranks are in one place
        epoch_loop = trainer.fit_loop.epoch_loop
        for results in map(names.results, (epoch_loop, epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop)):
            self._values[id(results)] = LoggedValues(trainer, results, self._group, self._monitors.note)
        self._plan = StepPlan(self._values[id(names.results(epoch_loop))].steps)
        self._plan.rider.join(control)
        events.log_value.around(Order.METRICS, self._log, with_owner=True)
        events.read_logged_values.around(Order.METRICS, self._read, with_owner=True)
        events.fit.before(Order.METRICS, self._before_fit)
        events.around_module_hooks(Order.METRICS, "epoch_start", after=lambda: self._reduce_epoch(at_end=False))
        events.around_module_hooks(Order.METRICS, ".on_before_backward", after=self._before_backward)
        events.batch_processed.before(Order.METRICS, self._after_step)
        events.checkpoint_reads_monitor.before(Order.METRICS, self._before_callback_reads)
        events.early_stopping_check.before(Order.METRICS, self._before_callback_reads)
        events.scheduler_reads_monitor.before(Order.METRICS, self._before_scheduler_reads)
        events.logging_batch_end.before(Order.METRICS, self._after_batch_hooks)
        events.write_evaluation_step.around(Order.METRICS, self._hold_step)
        events.evaluation_loader_end.before(Order.METRICS, self._end_loader)
        events.epoch_end_hooks.before(Order.METRICS, self._reduce_epoch)
        # The module's hook sees what callbacks have logged, and ModelCheckpoint what the module has.
        events.around_module_hooks(Order.METRICS, "epoch_end", self._reduce_epoch, self._reduce_epoch)
        events.logging_epoch_end.before(Order.METRICS, self._reduce_epoch)

    def _before_fit(self) -> None:
        """After the sanity check, before Lightning first looks at ``should_stop``."""
        control, fit_loop = self.context.control, self.trainer.fit_loop
        if self.context.world_size > 1 and self._barrier is None:
            (name,) = control.all_max("the start of fit", [propose_barrier_id()])
            self._points_passed = 0
            self._barrier = TrainingBarrier(control, name, lambda: fit_loop.total_batch_idx + self._points_passed)
        if self.context.world_size > 1:
            self._stand_ins = self._stand_ins or StandIns(self.context, self._is_stand_in, self._real_ranks)
        self._monitors.before_fit()
        self._stop.agree()

    def on_train_start(self) -> None:
        self._first_batch = True
        self._has_logger = any(self.context.control.all_max("the start of training", [bool(self.trainer.loggers)]))
        self._stop.agree()

    def on_evaluation_end(self) -> None:
        if self.trainer.state.fn == TrainerFn.FITTING:
            self._stop.agree()

    def on_exception(self, exception: BaseException) -> None:
        if self._stand_ins is not None:
            self._stand_ins.end()

    def teardown(self) -> None:
        if self._stand_ins is not None:
            self._stand_ins.end()
        self._plan.rider.leave()
        for closable in filter(None, (self._barrier, self._monitors, *self._values.values())):
            closable.close()
        self._reset()

    # Logging and reading

    @property
    def _active(self) -> LoggedValues:
        return self._values[id(names.results(self.trainer))]

    @torch.compiler.disable
    def _log(self, results: Any, proceed: Callable[..., None], fx: str, name: str, value: Any, **options: Any) -> None:
        values, stand_ins = self._values[id(results)], self._stand_ins
        if stand_ins is not None and stand_ins.is_active and results.training:
            has_step = stand_ins.log(values, proceed, fx, name, value, options)
        else:
            has_step = values.log(proceed, self._evaluation.batch, fx, name, value, options)
        if not (has_step and results.training):
            return
        if fx == "on_train_batch_end":
            self._plan.request(Point.AFTER_HOOKS)
        elif self._plan.backward_has_begun or not self.context.module.automatic_optimization:
            self._plan.request(Point.AFTER_STEP)
        else:
            self._plan.request(Point.WITH_GRADIENTS)

    @torch.compiler.disable
    def _read(self, results: Any, proceed: Callable[[bool], Any], on_step: bool) -> Any:
        unreduced = self._values[id(results)].unreduced(on_step)
        if unreduced and (results.training or not on_step) and not self.context.failing:
            self._read_early(on_step, unreduced[-1].origin)
        values = proceed(on_step)
        if unreduced and on_step and results.training:  # the bar keeps the last reduced value
            for name in self._values[id(results)].step_names():
                values["pbar"].pop(name, None)
        self._monitors.overlay(results.training, on_step, values["callback"])
        return values

    def _read_early(self, on_step: bool, origin: str) -> None:
        """A hook reads what was logged since the ranks last met."""
        line = _reading_line()
        place = f"reading the logged values at {line}" if line else "reading the logged values"
        if not on_step:  # the other ranks answer at their next meeting
            self._active.reduce(place, totals=True, objects=True, arrived=False)
        elif not line or line in self._lone_readers:
            return
        elif self._all_call(place, READ_PATIENCE_S):  # those that do not may be in the backward pass, and cannot answer
            self._reduce_within_batch(place)
        else:
            self._lone_readers.add(line)
            log.warning(
                f"{line} reads the logged values before the step has ended, and not on all ranks, so {origin} holds "
                f"the value of rank {self.context.rank} alone there. Read it on every rank, or in a later hook."
            )

    def _all_call(self, call: str, patience_s: float = math.inf) -> bool:
        return self._barrier is None or self._barrier.all_call(call, patience_s)

    # In a training batch

    def _before_backward(self) -> None:
        self._plan.backward_has_begun = True
        self._request_stop()

    def _request_stop(self) -> None:
        if self._stop.is_new:
            self._plan.request(Point.SHOULD_STOP)

    def _after_step(self) -> None:
        self._points_passed += 1  # a rank that waits for the values has gone past any earlier read
        plan = self._plan
        alike, plan.backward_has_begun = plan.take_alike(), False
        if alike is not None and plan.needed == Point.WITH_GRADIENTS and not self._first_batch:
            self._active.reduce_alike(_END_OF_BATCH, alike)
        elif plan.needed or self._first_batch:
            self._active.reduce(_END_OF_BATCH)
        self._reduce_unannounced()

    def _reduce_unannounced(self) -> None:
        """A hook's first value can come after the batch's last frame. From the next frame on, the plan covers it.

        Ranks that have not logged one do not know of it, so it waits for that frame unless all have.
        """
        if self._active.steps() and self._all_call(_END_OF_BATCH):
            self._active.reduce(_END_OF_BATCH)
        self._points_passed += 1

    def _reduce_within_batch(self, place: str) -> None:
        self._active.reduce(place)
        self._plan.forget_names()

    @property
    def _is_in_training_batch(self) -> bool:
        return self.trainer.training and names.first_loop_iter(self.trainer) is not None

    def _before_callback_reads(self) -> None:
        if self._is_in_training_batch and not self.context.failing:
            self._reduce_within_batch("a callback reading its monitor")
            self._monitors.agree("a callback reading its monitor")

    def _before_scheduler_reads(self) -> None:
        if self._is_in_training_batch:
            self._monitors.agree("a scheduler reading its monitor")

    def _after_batch_hooks(self) -> None:
        if not self.trainer.training:
            return
        self._request_stop()
        # Another rank's first request may still be on its way, and a logger must never get an unreduced value.
        writes = self._has_logger and _writes_this_step(self.trainer)
        if self._plan.needed >= Point.AFTER_HOOKS or self._first_batch or writes:
            self._active.reduce(_END_OF_BATCH)
        self._reduce_unannounced()
        self._first_batch = False
        if self._plan.needed == Point.SHOULD_STOP:
            self._stop.agree()
        elif self._stop.is_new:
            self._stop.stop_if_all_do(self._all_call)

    # Loaders and epochs

    def _hold_step(self, write: Callable[[int], None], step: int) -> None:
        self._active.hold_step(step)
        write(step)

    def _end_loader(self) -> None:
        self._evaluation.enter_loader()
        self._active.count_summaries()
        self._active.write_steps()
        self._reduce_epoch()
        self._evaluation.leave_loader()

    def _reduce_epoch(self, at_end: bool = True) -> None:
        if names.results(self.trainer) is None:  # prediction logs nothing
            return
        place = "the end of the epoch" if at_end else "the start of the epoch"
        while not self._active.reduce(place, totals=True, objects=at_end):
            pass
        self._monitors.agree(place, with_totals=at_end, fill=self._evaluation.counted_no_batch)
        if self.trainer.training:
            self._stop.agree()


def _reading_line() -> str | None:
    """The line that has asked the Trainer for its metrics, unless it is a library's."""
    for frame, line in outwards(sys._getframe()):
        if not source_name(frame.f_globals.get("__name__", "")).startswith(_BELOW_THE_READER):
            return user_line_among([(frame, line)])
    return None


def _writes_this_step(trainer: Trainer) -> bool:
    """Whether the current training batch's values go to the loggers, on a rank that has any."""
    if names.is_accumulating(trainer) and trainer.lightning_module.automatic_optimization:
        return False
    every = trainer.log_every_n_steps  # type: ignore[attr-defined]
    return every > 0 and (names.logger_step(trainer) + 1) % every == 0

"""A training batch that runs only so that collectives meet counts in no logged value, metric or buffer."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from lightning_coll.engines.metrics.metric_states import updates_undone
from lightning_coll.engines.metrics.sharding import BatchStatus
from lightning_coll.engines.metrics.stand_in import StandInLayers
from lightning_coll.strategy import lightning_names as names
from lightning_coll.strategy.context import RunContext
from lightning_coll.strategy.loop_events import Order
from lightning_coll.strategy.metrics.logged_values import LoggedValues

_LEFT_OUT = BatchStatus(number=0, is_repeat=True)
_LEFT_OUT_OF_TOTALS = BatchStatus(is_repeat=True)


class StandIns:
    """Lasts for one ``fit``. ``is_stand_in`` and ``real_ranks`` tell of the round that the loop has begun.

    The hooks around the update belong to the step, and count on every rank.
    """

    def __init__(
        self, context: RunContext, is_stand_in: Callable[[], bool], real_ranks: Callable[[], Sequence[int] | None]
    ) -> None:
        self._context, self._is_stand_in, self._real_ranks = context, is_stand_in, real_ranks
        self.is_active = False
        """Whether the code that is running belongs to a stand-in."""
        self._is_under_way = self._listens = False
        self._scope = ExitStack()
        self._layers: StandInLayers | None = None
        options = context.options
        self._trains_alone = options.grad_sync == "local_sgd"
        is_source = context.rank == 0 and not options.invariant  # the others' are overwritten before they are used
        self._keeps_buffers = self._trains_alone or is_source or options.for_core().has_own_buffers
        context.events.logging_batch_start.after(Order.METRICS, self._begin)
        if context.trainer.ckpt_path:  # the remaining hooks of the checkpoint's batch are called here
            context.events.batch_end.before(Order.METRICS, self._begin)

    def log(self, values: LoggedValues, stock: Callable, fx: str, name: str, value: Any, options: dict) -> bool:
        """As ``values.log``. The step keeps the value of this rank's previous batch, unless that may be an old one."""
        is_written = self._context.rank == 0 and not (self._trains_alone or options.get("sync_dist"))
        if is_written and fx == "on_train_batch_end":  # such as the learning rate, which has changed since
            return values.log(stock, _LEFT_OUT_OF_TOTALS, fx, name, value, options)
        results, key = names.results(self._context.trainer), f"{fx}.{name}"
        before = None if self._trains_alone or key not in results else names.step_value(results[key])
        has_step_value = values.log(stock, _LEFT_OUT, fx, name, value, options)
        if key in results and not has_step_value:
            names.step_value.set(results[key], before)
        return has_step_value

    def end(self) -> None:
        self._is_under_way = False
        self._pause()

    def _begin(self) -> None:
        if self._is_stand_in() and self._context.trainer.training:
            self._is_under_way = True
            self._listen()
            self._go_on()

    def _go_on(self) -> None:
        if self._is_under_way and not self.is_active:
            self.is_active = True
            self._scope.enter_context(updates_undone(self._context.module))

    def _pause(self) -> None:
        if self.is_active:
            self.is_active = False
            self._scope.close()

    def _listen(self) -> None:
        if self._listens:
            return
        self._listens, events = True, self._context.events
        events.training_step.around(Order.METRICS, self._run)
        events.around_all_hooks(Order.METRICS, "on_before_zero_grad", self._pause, self._go_on)
        events.backward.around(Order.METRICS, self._run)  # activation checkpointing runs layers again
        events.closure_end.before(Order.METRICS, self._pause)
        if not self._context.module.automatic_optimization:
            events.optimizer_step.after(Order.METRICS, self._go_on)
        events.batch_processed.before(Order.METRICS, self._go_on)
        events.save_checkpoint.around(Order.METRICS, self._save)
        events.validation_is_due.before(Order.METRICS, self.end)
        events.epoch_batches.after(Order.METRICS, self._end_epoch)

    def _run(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_under_way:
            return run(*args, **kwargs)
        self._go_on()  # an optimizer may evaluate its closure again
        self._layers = self._layers or StandInLayers(self._context.module)
        with self._layers.left_out(self._keeps_buffers, self._real_ranks()):
            return run(*args, **kwargs)

    def _save(self, save: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        was_active = self.is_active
        self._pause()
        save(*args, **kwargs)
        if was_active:
            self._go_on()

    def _end_epoch(self) -> None:
        self.end()
        self._layers = None  # the next epoch's start hooks may change them

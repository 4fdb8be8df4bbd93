"""A training batch that runs only so that collectives meet counts in no logged value, metric or buffer."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning_coll.engines.metrics.metric_states import updates_undone
from lightning_coll.engines.metrics.sharding import BatchStatus
from lightning_coll.engines.metrics.stand_in import StandInLayers
from lightning_coll.strategy import lightning_names as names
from lightning_coll.strategy.context import RunContext
from lightning_coll.strategy.loop_events import Order

REPEAT = BatchStatus(number=0, is_repeat=True)
"""It is logged as an evaluation batch that only fills a round."""


class StandIns:
    """Lasts for one ``fit``. ``is_stand_in`` tells of the batch that the loop has begun."""

    def __init__(self, context: RunContext, is_stand_in: Callable[[], bool]) -> None:
        self._context, self._is_stand_in = context, is_stand_in
        self.is_active = False
        """From a stand-in's first hook to its last."""
        self._scope = ExitStack()
        self._layers: StandInLayers | None = None
        self._listens = False
        options = context.options
        self._trains_alone = options.grad_sync == "local_sgd"
        is_source = context.rank == 0 and not options.invariant  # the others' are overwritten before they are used
        self._keeps_buffers = self._trains_alone or is_source or options.for_core().has_own_buffers
        context.events.logging_batch_start.after(Order.METRICS, self._begin)
        if context.trainer.ckpt_path:  # the last batch's remaining hooks are called here
            context.events.batch_end.before(Order.METRICS, self._begin)

    @contextmanager
    def step_value_kept(self, results: Any, key: str) -> Iterator[None]:
        """The step keeps the value of this rank's previous batch, unless that is an old one by now."""
        before = None if self._trains_alone or key not in results else names.step_value(results[key])
        yield
        if key in results:
            names.step_value.set(results[key], before)

    def end(self) -> None:
        if self.is_active:
            self.is_active = False
            self._scope.close()

    def _begin(self) -> None:
        if self._is_stand_in() and self._context.trainer.training and not self.is_active:
            self._listen()
            self.is_active = True
            self._scope.enter_context(updates_undone(self._context.module))

    def _listen(self) -> None:
        if not self._listens:
            self._listens, events = True, self._context.events
            events.training_step.around(Order.METRICS, self._run)
            events.backward.around(Order.METRICS, self._run)  # activation checkpointing runs layers again
            events.save_checkpoint.around(Order.METRICS, self._save)
            events.validation_is_due.before(Order.METRICS, self.end)
            events.epoch_batches.after(Order.METRICS, self._end_epoch)

    def _run(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self.is_active:
            return run(*args, **kwargs)
        self._layers = self._layers or StandInLayers(self._context.module)
        with self._layers.left_out(self._keeps_buffers):
            return run(*args, **kwargs)

    def _save(self, save: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        was_active = self.is_active
        self.end()
        save(*args, **kwargs)
        if was_active:
            self._begin()

    def _end_epoch(self) -> None:
        self.end()
        self._layers = None  # the next epoch's start hooks may change them

"""The agreed stop while ranks validate, test or predict."""

from collections.abc import Callable
from typing import Any

import torch

from lightning_coll.engines.checkpoints.weights import WeightChecksum
from lightning_coll.engines.metrics.store_barrier import EvaluationBarrier, propose_barrier_id
from lightning_coll.process.logs import get_logger
from lightning_coll.strategy.adapter import Adapter
from lightning_coll.strategy.context import RunContext
from lightning_coll.strategy.loop_events import Order
from lightning_coll.strategy.preemption.adapter import PreemptionAdapter

log = get_logger(__name__)

_NO_BATCH_LEFT = "no evaluation batch left (a collective in the step needs equally many batches on all ranks)"


class EvaluationStop(Adapter):
    """Lets a signal end a long evaluation. Without one, ranks meet only at its start and at the end of each loader."""

    _before_validation: WeightChecksum | None = None
    _postponed = False
    _pause: EvaluationBarrier | None = None

    def __init__(self, context: RunContext, preemption: PreemptionAdapter, finish_weights: Callable[[], None]) -> None:
        super().__init__(context)
        self._preemption, self._finish_weights = preemption, finish_weights

    def after_setup(self) -> None:
        events = self.context.events
        events.validation.around(Order.PREEMPTION, self._validate)
        for batch in (events.evaluation_batch, events.prediction_batch):
            batch.before(Order.PREEMPTION, self._before_batch)
        for end in (events.evaluation_loader_end, events.prediction_end):
            end.before(Order.PREEMPTION, self._end_of_batches)

    def on_evaluation_start(self) -> None:
        self._listen(*self.context.control.all_max("the start of the evaluation", [propose_barrier_id()]))

    def _close(self) -> None:
        pause, self._pause = self._pause, None
        if pause is not None:
            pause.close()

    on_evaluation_end = teardown = _close

    def _validate(self, original: Callable[[], Any]) -> Any:
        if self._preemption.would_save():
            self._finish_weights()
            self._before_validation = WeightChecksum(self.trainer.lightning_module)
        try:
            return original()
        finally:
            self._before_validation, self._postponed = None, False

    def _listen(self, name: int) -> None:
        if self.context.world_size > 1 and not self._postponed:
            self._pause = EvaluationBarrier(self.context.control, name, self._drain)

    def _drain(self) -> None:
        device = self.context.device
        if device.type != "cpu":
            torch.get_device_module(device).synchronize(device)

    def _before_batch(self) -> None:
        alone = self.context.world_size == 1
        if alone or (self._pause is not None and self._pause.before_batch()):
            self._meet(busy=True)

    def _end_of_batches(self) -> None:
        if self._pause is not None:
            self._pause.finish()
        while self._meet(busy=False):
            pass

    def _meet(self, busy: bool) -> bool:
        """Stop if any rank has asked for it. Otherwise return whether any has batches left."""
        control = self.context.control
        shown = None if busy else _NO_BATCH_LEFT
        any_busy, name = control.all_max("a pause in the evaluation", [busy, propose_barrier_id()], shown)
        self._close()
        if control.agreed_stop and not self._must_finish_validation():
            self._preemption.stop()
        self._listen(name)
        return bool(any_busy)

    def _must_finish_validation(self) -> bool:
        """Weight averaging swaps other weights in to validate them. A save now would resume with the wrong ones."""
        if self._before_validation is not None and not self._postponed:
            changed = self._before_validation.has_changed()
            self._postponed = any(self.context.control.all_max("the stop in validation", [changed]))
            if self._postponed and self.context.rank == 0:
                log.warning("This validation runs on other weights than training does. The stop waits for its end.")
        return self._postponed

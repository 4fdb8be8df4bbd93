"""Measures this rank's training steps, for ``CommStats``."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd import Variable
from torch.nn.parallel import DistributedDataParallel

from lightning_coll.callbacks.comm_stats.step_stats import Costs
from lightning_coll.callbacks.comm_stats.step_timer import BATCH, DATA, WAIT, Span, StepTimer, peak_memory
from lightning_coll.comm import calls
from lightning_coll.comm.backend import Communicator
from lightning_coll.strategy import lightning_names as names
from lightning_coll.strategy.context import RunContext
from lightning_coll.strategy.loop_events import Order


class StepMeter:
    """The measurements of one ``fit``. Its patches go with the strategy's, at teardown.

    ``after_step`` gets the loggers' number for each step that has ended.
    """

    def __init__(self, context: RunContext, after_step: Callable[[int], None]) -> None:
        self.counts_bytes = True
        self._trainer, self._device, self._after_step = context.trainer, context.device, after_step
        self._timer = StepTimer(context.device)
        self._taken = self._bytes = self._step_bytes = 0
        self._data_since: Any = None
        self._has_batch = False
        events = context.events
        events.batch.around(Order.CALLBACKS, self._time_batch)
        events.batch_end.around(Order.CALLBACKS, self._time_waits_in)
        events.logging_batch_start.before(Order.CALLBACKS, self._batch_arrived)
        events.fetch_start.before(Order.CALLBACKS, self._before_fetch)
        events.fetch_end.before(Order.CALLBACKS, self._after_fetch)
        if isinstance(self._trainer.model, DistributedDataParallel):
            self._watch_wrapper(self._trainer.model, context)

    @property
    def steps(self) -> int:
        """How many steps have ended."""
        return self._timer.step

    def take(self) -> tuple[Costs, list[Span]]:
        """What has been measured since the last call. On CUDA this waits for the GPU."""
        spans, steps = self._timer.collect(), range(self._taken, self.steps)
        costs = Costs.of(spans, steps, self._bytes, peak_memory(self._device))
        self._taken, self._bytes = self.steps, 0
        return costs, spans

    def _time_batch(self, advance: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        name, sent = f"step {self._trainer.global_step}", Communicator.total_bytes_sent
        start = self._data_since = self._timer.now()
        try:
            with _observing(self._time_wait):
                result = advance(*args, **kwargs)
        finally:
            self._end_data_wait()
            self._timer.add(BATCH, name, start)
            self._step_bytes += Communicator.total_bytes_sent - sent
            trained, self._has_batch = self._has_batch, False  # a resumed loop may only pass through to validation
        if trained and not names.is_accumulating(self._trainer):
            self._timer.step += 1
            self._bytes, self._step_bytes = self._bytes + self._step_bytes, 0
            self._time_waits_in(self._after_step, names.logger_step(self._trainer))
        return result

    def _time_waits_in(self, function: Callable[..., Any], *args: Any) -> Any:
        """Ranks that exchange no gradients in a step wait for the slowest one between batches instead."""

        def observe(call: calls.Call) -> Callable[[], None]:
            if not self._trainer.training:
                return lambda: None
            start, end_wait = self._timer.now(), self._time_wait(call)

            def end() -> None:
                end_wait()
                self._timer.add(BATCH, "between batches", start)

            return end

        with _observing(observe):
            return function(*args)

    def _batch_arrived(self) -> None:
        if self._trainer.training:
            self._has_batch = True
            self._end_data_wait()

    def _before_fetch(self) -> None:
        if self._has_batch:  # training_step reads the loader itself
            self._data_since = self._timer.now()

    def _after_fetch(self) -> None:
        if self._has_batch:
            self._end_data_wait()

    def _end_data_wait(self) -> None:
        if self._data_since is not None:
            self._timer.add(DATA, "data", self._data_since)
            self._data_since = None

    def _time_wait(self, call: calls.Call) -> Callable[[], None]:
        fetching = self._data_since is not None
        self._end_data_wait()  # ranks may agree on something while they fetch, and that is not the loader's time
        start = self._timer.now()

        def end() -> None:
            self._timer.add(WAIT, call.operation, start)
            if fetching:
                self._data_since = self._timer.now()

        return end

    def _watch_wrapper(self, wrapper: DistributedDataParallel, context: RunContext) -> None:
        """torch's wrapper communicates out of sight, so its wait is timed from outside and its bytes are computed."""
        ignored, size = wrapper.parameters_to_ignore, context.world_size
        synced = [p for name, p in wrapper.module.named_parameters() if p.requires_grad and name not in ignored]
        sent = 2 * sum(p.nbytes for p in synced) * (size - 1) // size
        self.counts_bytes = "comm_hook" not in wrapper._get_ddp_logging_data()
        context.events.backward.around(Order.CALLBACKS, partial(self._time_backward, wrapper, sent))
        context.patches.wrap(wrapper, "_sync_buffers", self._time_buffers)  # with which a forward pass begins

    def _time_buffers(self, broadcast: Callable[[], None]) -> None:
        """Ranks wait here for one whose batch is late, and would otherwise look just as slow."""
        start = self._timer.now()
        broadcast()
        if self._has_batch:  # not in validation
            self._timer.add(WAIT, "torch's broadcast of buffers", start)

    def _time_backward(self, wrapper: Any, sent: int, backward: Any, loss: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        computed = []
        if wrapper.require_backward_grad_sync and loss.requires_grad:
            # Final callbacks run in the order in which they were queued, so this precedes the wait for the buckets.
            queue = Variable._execution_engine.queue_callback
            loss.register_hook(lambda _: queue(lambda: computed.append(self._timer.now())))
        result = backward(loss, *args, **kwargs)
        if computed:
            self._timer.add(WAIT, "torch's all-reduce", computed[0])
            self._step_bytes += sent
        return result


@contextmanager
def _observing(observer: Callable[[calls.Call], Callable[[], None]]) -> Iterator[None]:
    calls.observers.append(observer)
    try:
        yield
    finally:
        calls.observers.remove(observer)

"""Measures this rank's training steps, for ``CommStats``."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from lightning_coll.comm import calls
from lightning_coll.comm.backend import Wire
from lightning_coll.local.step_stats import Costs
from lightning_coll.local.step_timer import BATCH, DATA, WAIT, Span, StepTimer, peak_memory
from lightning_coll.strategy.coll_strategy import CollStrategy
from lightning_coll.strategy.internals import batch_timing


class StepMeter:
    """The measurements of one ``fit``. Its patches go with the strategy's, at teardown.

    ``after_step`` gets the loggers' number for each step that has ended.
    """

    def __init__(self, trainer: Trainer, strategy: CollStrategy, after_step: Callable[[int], None]) -> None:
        self.counts_bytes = True
        self._trainer, self._strategy, self._after_step = trainer, strategy, after_step
        self._timer = StepTimer(strategy.root_device)
        self._taken = self._bytes = self._step_bytes = self._wrapper_bytes = 0
        self._data_since: Any = None
        self._has_batch = False
        batch_timing.wrap_training_batch(strategy.patches, trainer, self._time_batch)
        batch_timing.wrap_after_batch(strategy.patches, trainer, self._time_waits_in)
        batch_timing.on_batch_ready(strategy.patches, trainer, self._batch_arrived)
        batch_timing.around_fetch(strategy.patches, trainer, self._before_fetch, self._after_fetch)
        if isinstance(strategy.model, DistributedDataParallel):
            self._watch_wrapper(strategy.model)

    @property
    def steps(self) -> int:
        """How many steps have ended."""
        return self._timer.step

    def take(self) -> tuple[Costs, list[Span]]:
        """What has been measured since the last call. On CUDA this waits for the GPU."""
        spans, steps = self._timer.collect(), range(self._taken, self.steps)
        costs = Costs.of(spans, steps, self._bytes, peak_memory(self._strategy.root_device))
        self._taken, self._bytes = self.steps, 0
        return costs, spans

    def _time_batch(self, advance: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        name, sent = f"step {self._trainer.global_step}", Wire.total_bytes_sent
        start = self._data_since = self._timer.now()
        try:
            with _observing(self._time_wait):
                result = advance(*args, **kwargs)
        finally:
            self._end_data_wait()
            self._timer.add(BATCH, name, start)
            self._step_bytes += Wire.total_bytes_sent - sent
            trained, self._has_batch = self._has_batch, False  # a resumed loop may only pass through to validation
        if trained and (step := batch_timing.logger_step(self._trainer)) is not None:
            self._timer.step += 1
            self._bytes, self._step_bytes = self._bytes + self._step_bytes, 0
            self._time_waits_in(self._after_step, step)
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

    def _watch_wrapper(self, wrapper: DistributedDataParallel) -> None:
        """torch's wrapper communicates out of sight, so its wait is timed from outside and its bytes are computed."""
        ignored, size = wrapper.parameters_to_ignore, self._strategy.world_size
        synced = [p for name, p in wrapper.module.named_parameters() if p.requires_grad and name not in ignored]
        self._wrapper_bytes = 2 * sum(p.nbytes for p in synced) * (size - 1) // size
        self.counts_bytes = not batch_timing.has_comm_hook(wrapper)
        self._strategy.patches.wrap(self._strategy, "backward", self._time_wrapper)
        batch_timing.wrap_buffer_broadcast(self._strategy.patches, wrapper, self._time_buffers)

    def _time_buffers(self, broadcast: Callable[[], None]) -> None:
        """Ranks wait here for one whose batch is late, and would otherwise look just as slow."""
        start = self._timer.now()
        broadcast()
        if self._has_batch:  # not in validation
            self._timer.add(WAIT, "torch's broadcast of buffers", start)

    def _time_wrapper(self, backward: Callable[..., Any], loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        computed = []
        if self._strategy.model.require_backward_grad_sync and loss.requires_grad:  # type: ignore[union-attr]
            batch_timing.when_gradients_are_computed(loss, lambda: computed.append(self._timer.now()))
        result = backward(loss, *args, **kwargs)
        if computed:
            self._timer.add(WAIT, "torch's all-reduce", computed[0])
            self._step_bytes += self._wrapper_bytes
        return result


@contextmanager
def _observing(observer: Callable[[calls.Call], Callable[[], None]]) -> Iterator[None]:
    calls.observers.append(observer)
    try:
        yield
    finally:
        calls.observers.remove(observer)

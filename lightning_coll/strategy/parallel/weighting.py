"""Gives the Trainer's batches their weights. It listens to the loops only from the first batch that needs it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_coll.engines.parallel.batch_weights import BatchWeights
from lightning_coll.engines.parallel.data_parallel import DataParallel
from lightning_coll.engines.parallel.shardable import is_elementwise
from lightning_coll.strategy.context import RunContext
from lightning_coll.strategy.loop_events import Order


class Weighting:
    """Lasts for one ``fit``. ``ParallelAdapter`` documents the public methods."""

    def __init__(self, context: RunContext, core: DataParallel) -> None:
        self._context, self._core = context, core
        self.weights = BatchWeights(core)
        self._listens = self._skips_step = False
        self._divisor: float | None = None
        """Of each loss, where that is not ``accumulate_grad_batches``."""
        size, world = context.options.micro_batches_per_step, context.world_size
        if size and (context.options.invariant or size % world):
            # Dividing by the accumulation and then by the world size would round differently for each.
            self._divisor = size if context.options.invariant else size / world
            context.events.divide_loss_by(self._divisor)

    def stand_in(self, run: bool) -> None:
        self._listen()
        self.weights.is_stand_in = True
        self._skips_step = not run and self._core.bucketed is not None and not self._core.loop.is_manual()

    def average_over(self, count: int) -> None:
        self._listen()
        self.weights.count = count

    def add_in_order(self, ranks: Sequence[int]) -> None:
        self._listen()
        if (sync := self._core.bucketed) and sync.invariance:
            sync.reducer.grads.comm_hook.order = sync.invariance.statistics.order = ranks

    def _listen(self) -> None:
        if not self._listens:
            self._listens, events = True, self._context.events
            events.optimization.around(Order.PARALLEL, self._optimize)
            events.optimizer_step.around(Order.PARALLEL, self._optimizer_step)
            events.training_step.around(Order.PARALLEL, self._training_step)
            events.backward.around(Order.PARALLEL, self._backward)
            self._core.vetoes.append(self.weights.is_empty)

    def _optimize(self, run: Callable[..., Any], *args: Any) -> Any:
        core, rounds = self._core, self._context.trainer.accumulate_grad_batches
        batches = (self._divisor or rounds) * (1 if core.options.invariant else core.sync.comm.size)
        try:
            with self.weights.batch(not core.loop.is_manual() and not args[1] % rounds, rounds, batches):
                return run(*args)
        finally:
            self._skips_step = False
            if core.bucketed:
                core.bucketed.reducer.grads.comm_hook.order = None

    def _training_step(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output = self._core.loss_or_stand_in(None) if self._skips_step else run(*args, **kwargs)
        if not self._core.loop.is_manual():
            self.weights.end_forward()
        return output

    def _backward(self, run: Callable[..., None], loss: Tensor, *args: Any, **kwargs: Any) -> None:
        self.weights.backward(loss, lambda weighted: run(weighted, *args, **kwargs))

    def _optimizer_step(
        self, step: Callable[..., Any], optimizer: Optimizer, closure: Callable[[], Any], *args: Any, **kwargs: Any
    ) -> Any:
        if not is_elementwise(optimizer, self._core.options.elementwise_optimizers or ()):
            closure = partial(self._weighted_loss, closure)
        try:
            return step(optimizer, closure, *args, **kwargs)
        finally:
            self.weights.end_step(optimizer)

    def _weighted_loss(self, closure: Callable[[], Any]) -> Any:
        """An optimizer such as LBFGS steers by the loss, which must be the one that the gradient belongs to."""
        loss = closure()
        return self.weights.if_counted(self.weights.weighted(loss)) if isinstance(loss, Tensor) else loss

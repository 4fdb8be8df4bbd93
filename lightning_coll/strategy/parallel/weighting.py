"""Gives the Trainer's batches their weights. It listens to the loops only from the first batch that needs it."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_coll.engines.parallel.batch_weights import BatchWeights
from lightning_coll.engines.parallel.data_parallel import DataParallel
from lightning_coll.engines.parallel.shardable import is_elementwise
from lightning_coll.engines.parallel.weighted_mean import WeightedMean
from lightning_coll.errors import ConfigError
from lightning_coll.strategy.context import RunContext
from lightning_coll.strategy.loop_events import Order


class Weighting:
    """Lasts for one ``fit``. ``ParallelAdapter`` documents the public methods."""

    def __init__(self, context: RunContext, core: DataParallel, scales_loss: bool) -> None:
        self._context, self._core = context, core
        self._key = context.options.loss_weight_key
        self.weights = WeightedMean(core, scales_loss) if self._key else BatchWeights(core)
        self._listens = False
        self._divisor: float | None = None
        """Of each loss, where that is not ``accumulate_grad_batches``."""
        size, world = context.options.micro_batches_per_step, context.world_size
        if size and (context.options.invariant or size % world):
            # Dividing by the accumulation and then by the world size would round differently for each.
            self._divisor = size if context.options.invariant else size / world
            context.events.divide_loss_by(self._divisor)
        if self._key:
            self._refuse_manual_optimization()
            self._listen()

    def stand_in(self) -> None:
        self._listen()
        self.weights.is_stand_in = True

    def average_over(self, count: int) -> None:
        self._listen()
        self.weights.count = count

    def add_in_order(self, ranks: Sequence[int] | None) -> None:
        self._listen()
        self.weights.round_has_stand_ins = ranks is not None and len(ranks) < self._context.world_size
        if (sync := self._core.bucketed) and sync.invariance:
            sync.reducer.grads.comm_hook.order = sync.invariance.statistics.order = ranks

    def _listen(self) -> None:
        if not self._listens:
            self._listens, events = True, self._context.events
            events.optimization.around(Order.PARALLEL, self._optimize)
            events.optimizer_step.around(Order.PARALLEL, self._optimizer_step)
            events.training_step.around(Order.PARALLEL, self._training_step)
            events.backward.around(Order.PARALLEL, self._backward)
            events.batch_processed.before(Order.PARALLEL, self._forget)
            self._core.vetoes.append(self.weights.is_empty)

    def _forget(self) -> None:
        """Also after a batch that was never optimized, as when ``on_train_batch_start`` returns -1."""
        self.weights.is_stand_in, self.weights.count = False, None
        self.add_in_order(None)

    def _optimize(self, run: Callable[..., Any], *args: Any) -> Any:
        core, rounds = self._core, self._context.trainer.accumulate_grad_batches
        if self._key:
            self._refuse_manual_optimization()
        batches = (self._divisor or rounds) * (1 if core.options.invariant else core.sync.comm.size)
        with self.weights.batch(not core.loop.is_manual() and not args[1] % rounds, rounds, batches):
            return run(*args)

    def _training_step(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output = run(*args, **kwargs)
        if isinstance(self.weights, WeightedMean):
            trainer = self._context.trainer
            place = f"batch {trainer.fit_loop.epoch_loop.batch_idx} of epoch {trainer.current_epoch}"
            self.weights.weigh(self._weight_in(output), place)
        if not self._core.loop.is_manual():
            self.weights.end_forward()
        return output

    def _weight_in(self, output: Any) -> object:
        sync = self._core.bucketed
        if self.weights.is_stand_in or output is None or (sync and sync.is_idle):
            return 0
        return output.get(self._key) if isinstance(output, Mapping) else None

    def _refuse_manual_optimization(self) -> None:
        if self._core.loop.is_manual():
            raise ConfigError(
                f"loss_weight_key={self._key!r} cannot hold under manual optimization, where the optimizers have "
                "stepped by the time training_step returns. Remove it, and call manual_backward on the summed loss "
                "divided by self.trainer.strategy.reduce(tokens)."
            )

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

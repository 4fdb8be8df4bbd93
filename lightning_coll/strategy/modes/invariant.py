"""Gradients, clipping and BatchNorm statistics whose bits do not depend on the number of ranks."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from lightning.pytorch.callbacks import StochasticWeightAveraging
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer
from typing_extensions import override

from lightning_coll.engines.gradients import norms
from lightning_coll.engines.gradients.batch_norm import OrderedStatistics
from lightning_coll.engines.gradients.buffer_watch import BufferWatch
from lightning_coll.engines.gradients.replicas import parameters_of
from lightning_coll.engines.gradients.stores import GatheredStore, Store, drop_gradients
from lightning_coll.engines.gradients.sums import OrderedSum, Sum
from lightning_coll.errors import ConfigError
from lightning_coll.strategy.modes.all_reduce import AllReduce, Pass
from lightning_coll.strategy.modes.base import Closure
from lightning_coll.strategy.modes.gradient_readers import overriders
from lightning_coll.strategy.modes.reduce_scatter import ReduceScatter

if TYPE_CHECKING:
    from lightning_coll.strategy.coll_strategy import CollStrategy

# Comparing the buffers' values waits for the GPU, so later batches compare version counters alone.
_THOROUGH_BATCHES = 2


class InvariantAllReduce(AllReduce):
    """Every micro-batch's gradient goes to the owner of each shard, who adds them in their global order."""

    def __init__(self, strategy: "CollStrategy") -> None:
        super().__init__(strategy)
        self._statistics: OrderedStatistics | None = None
        self._watch: BufferWatch | None = None
        self._batches = 0

    # Start and end

    @override
    def prepare_model(self) -> None:
        for name, layer in self.module.named_modules():
            if isinstance(layer, nn.SyncBatchNorm):
                _refuse(f"SyncBatchNorm ({name!r}), which pools one batch from each rank", "Use plain BatchNorm")
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
                way_out = "Limit the norms of all rows in on_before_optimizer_step"
                _refuse(f"max_norm ({name!r}), which rewrites the rows that each rank looks up", way_out)
        for hook in overriders(self.trainer, "on_after_backward", "backward"):
            way_out = "Use on_before_optimizer_step, or set reads_gradients = False on that class if it reads none"
            _refuse(f"{hook}, which sees sums over as many batches as there are ranks", way_out)
        if any(isinstance(callback, StochasticWeightAveraging) for callback in self.trainer.callbacks):  # type: ignore[attr-defined]
            _refuse("StochasticWeightAveraging, which changes the accumulation", "Use WeightAveraging")
        super().prepare_model()

    @override
    def prepare_training(self) -> None:
        if any(isinstance(optimizer, LBFGS) for optimizer in self.strategy.optimizers):
            _refuse("LBFGS, which evaluates only each rank's last batch again", "Use another optimizer")
        super().prepare_training()
        self._statistics, self._batches = OrderedStatistics(self.module, self.wire), 0
        patches, loop = self.strategy.patches, self.trainer.fit_loop.epoch_loop.automatic_optimization
        patches.wrap(self.strategy.precision_plugin, "clip_grad_by_norm", self.clip_by_norm)
        # Dividing by the accumulation and then by the world size would round differently for each.
        result = SimpleNamespace(from_training_step_output=loop.output_result_cls.from_training_step_output)
        count = self.options.micro_batches_per_step
        patches.wrap(result, "from_training_step_output", lambda divide, output, _: divide(output, count))
        patches.set(loop, "output_result_cls", result)

    @override
    def teardown(self) -> None:
        if self._statistics is not None:
            self._statistics.stop()
        self._statistics = self._watch = None
        super().teardown()

    # The sum

    @override
    def make_sum(self) -> Sum:
        return OrderedSum(self.wire)

    @override
    def make_whole_store(self, summation: Sum) -> Store:
        return GatheredStore(summation, self.sync.buckets.capacity_bytes)

    @override
    def has_peers(self) -> bool:
        return True  # one rank takes the same path

    @override
    def while_accumulating(self) -> Pass:
        return Pass.SEND

    @override
    def open_window(self) -> None:
        super().open_window()
        drop_gradients(self.sync.names)  # every rank would add what was left
        assert self._statistics is not None
        self._statistics.forget()

    @override
    def fetch_late_gradients(self, kind: Pass) -> None:
        cause = "a parameter that gets its gradient in several parts, as under reentrant activation checkpointing"
        _refuse(cause, "Pass use_reentrant=False to checkpoint()")

    # Buffers

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        assert self._statistics is not None and self._buffers is not None
        self._watch = BufferWatch(self._buffers.named(), thorough=self._batches < _THOROUGH_BATCHES)
        self._batches += 1
        self._statistics.divert()

    @override
    def backward(self, run: Callable[..., None], loss: Tensor, *args: Any, **kwargs: Any) -> None:
        super().backward(run, loss, *args, **kwargs)
        assert self._statistics is not None and self._watch is not None and self._buffers is not None
        self._statistics.stop()
        if changed := self._watch.changed(self._buffers.named()):
            _refuse(
                f"buffers that change in training_step, since each rank sees other batches: {', '.join(changed)}",
                "Update them once per step, in on_before_optimizer_step",
            )
        self._statistics.collect()
        if not self.accumulating:
            self._statistics.fold()

    @override
    def share_buffers(self) -> None:
        """They are equal already."""

    # The update

    @override
    def optimizer_step(self, optimizer: Optimizer, closure: Closure, step: Callable[[Closure], Any]) -> Any:
        threads = torch.get_num_threads()
        if threads == 1:
            return super().optimizer_step(optimizer, closure, step)

        def closure_then_one_thread() -> Any:
            loss = closure()
            torch.set_num_threads(1)  # threads cut a tensor where its length says, and cuts change bits
            return loss

        try:
            return super().optimizer_step(optimizer, closure_then_one_thread, step)
        finally:
            torch.set_num_threads(threads)

    @override
    def grad_norm(self, params: list[Tensor]) -> Tensor:
        if self._sync is None:
            return super().grad_norm(params)
        self.control.vote("grad_norm")
        return self._norm(params)[0]

    def clip_by_norm(self, _clip_whole: Callable[..., None], optimizer: Optimizer, limit: float) -> None:
        params = parameters_of(optimizer)
        norm, pieces = self._norm(params)
        whole = [param.grad for param in params if param.grad is not None]
        norms.clip(pieces if self.sync.store.is_sharded else whole, norm, limit)

    def _norm(self, params: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        pieces = norms.owned_pieces(self.sync.store, self.sync.buckets, set(params))
        return norms.invariant_norm(pieces, self.wire, self.strategy.root_device), pieces


class InvariantReduceScatter(InvariantAllReduce, ReduceScatter):
    """The same sums, with a sharded update. Shard cuts are aligned, so the update has the same bits too."""


def _refuse(cause: str, way_out: str) -> NoReturn:
    raise ConfigError(f"deterministic='invariant' cannot hold with {cause}. {way_out}, or use deterministic=True.")

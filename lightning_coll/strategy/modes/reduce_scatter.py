"""ZeRO: each rank keeps a shard of the gradient and of the optimizer state, updates it, and shares the result."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_coll.engines.gradients import norms, sharded_state
from lightning_coll.engines.gradients.elementwise import is_elementwise
from lightning_coll.engines.gradients.movable import immovable, is_compiled, unshardable
from lightning_coll.engines.gradients.replicas import parameters_of
from lightning_coll.engines.gradients.sharded_update import ShardedUpdate
from lightning_coll.engines.gradients.stores import ShardStore, Store
from lightning_coll.engines.gradients.sums import Sum
from lightning_coll.local.logs import get_logger
from lightning_coll.strategy.internals.scaler import unscale_shards
from lightning_coll.strategy.modes.all_reduce import AllReduce, Pass
from lightning_coll.strategy.modes.base import Closure
from lightning_coll.strategy.modes.gradient_readers import gradient_readers

if TYPE_CHECKING:
    from lightning_coll.strategy.coll_strategy import CollStrategy

log = get_logger(__name__)


class ReduceScatter(AllReduce):
    """Falls back to whole gradients for code that reads them, and to whole state for optimizers that need it."""

    def __init__(self, strategy: "CollStrategy") -> None:
        super().__init__(strategy)
        self._update: ShardedUpdate | None = None
        self._said: set[str] = set()

    @property
    def update(self) -> ShardedUpdate:
        assert self._update is not None, "only while fitting"
        return self._update

    @property
    def in_shards(self) -> bool:
        """Whether gradients are sharded, so that ``param.grad`` is None."""
        return self._sync is not None and self._sync.store.is_sharded

    # Start and end

    @override
    def prepare_training(self) -> None:
        super().prepare_training()
        overlap = self.options.overlap_param_gather
        if overlap and is_compiled(self.module):
            overlap = False
            self._say("overlap_param_gather is off: compiled code cannot wait for a weight that is still on its way.")
        self._update = ShardedUpdate(self.sync, immovable(self.module), overlap)
        patches, plugin = self.strategy.patches, self.strategy.precision_plugin
        patches.wrap(plugin, "clip_grad_by_norm", self.clip_by_norm)
        patches.wrap(plugin, "clip_grad_by_value", self._clip_by_value)
        if self.scaler is not None:
            unscale_shards(self.scaler, patches, self.wire, self._shards_if_any)

    @override
    def adopt(self, optimizer: Optimizer) -> None:
        name = type(optimizer).__name__
        if not is_elementwise(optimizer, self.options.elementwise_optimizers or ()):
            reason = f"it is not known to be elementwise. If it is, pass elementwise_optimizers=[{name!r}]"
        else:
            reason = unshardable(parameters_of(optimizer), self.sync.names)
        if not reason or self.update.covers(optimizer):
            self.update.attach(optimizer)
            return
        self._say(f"{name} runs replicated, with whole gradients and state on every rank: {reason}.")
        if self.in_shards:
            self.sync.store = self.make_whole_store(self.sync.store.summation)

    @override
    def make_store(self, summation: Sum) -> Store:
        if not all(map(self.update.covers, self.strategy.optimizers)):
            return self.make_whole_store(summation)
        if readers := gradient_readers(self.trainer):
            size = sum(param.nbytes for param in self.sync.names if param.requires_grad) / 2**20
            self._say(
                f"Whole gradients are kept for {', '.join(readers)}: {size:.1f} MiB per rank and 1.5 times the "
                "traffic. Optimizer state is still sharded. A module or callback that never touches .grad may set "
                "reads_gradients = False."
            )
            return self.make_whole_store(summation)
        return ShardStore(summation, self.sync.buckets.capacity_bytes)

    @override
    def on_train_start(self) -> None:
        super().on_train_start()
        if self.in_shards:
            for owner in (self.module, *self.strategy.optimizers, self.module.optimizers()):
                self.strategy.patches.wrap(owner, "zero_grad", self._zero_grad)

    @override
    def teardown(self) -> None:
        update, self._update = self._update, None
        if update is not None:
            update.close()
        self._said.clear()
        super().teardown()

    def _say(self, message: str) -> None:
        if message not in self._said and self.strategy.is_global_zero:
            self._said.add(message)
            log.info(message)

    # One step

    @override
    def has_peers(self) -> bool:
        return True  # one rank's update too reads its gradients from the buckets

    @override
    def while_accumulating(self) -> Pass:
        return Pass.SEND if self.in_shards and self.options.shard_gradients else super().while_accumulating()

    @override
    def optimizer_step(self, optimizer: Optimizer, closure: Closure, step: Callable[[Closure], Any]) -> Any:
        self.update.stay_innermost(optimizer)
        try:
            return super().optimizer_step(optimizer, closure, step)
        finally:
            self.update.restore()

    def _zero_grad(self, zero_whole: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        zero_whole(*args, **kwargs)
        if self.in_shards:
            self.sync.forget()

    @override
    def finish_weights(self) -> None:
        if self._update is not None:
            self._update.finish()

    @override
    def grad_norm(self, params: list[Tensor]) -> Tensor:
        if not self.in_shards or self._ends_in_local_pass:
            return super().grad_norm(params)
        self.control.vote("grad_norm")
        return norms.total_norm(self._shards(params), self.wire, self.strategy.root_device)

    def clip_by_norm(self, clip_whole: Callable[..., None], optimizer: Optimizer, limit: float) -> None:
        if not self.in_shards:
            return clip_whole(optimizer, limit)
        pieces = self._shards(parameters_of(optimizer))
        norms.clip(pieces, norms.total_norm(pieces, self.wire, self.strategy.root_device), limit)

    def _clip_by_value(self, clip_whole: Callable[..., None], optimizer: Optimizer, limit: float) -> None:
        if not self.in_shards:
            return clip_whole(optimizer, limit)
        for piece in self._shards(parameters_of(optimizer)):
            torch.clamp_(piece, -limit, limit)

    def _shards(self, params: list[Tensor]) -> list[Tensor]:
        return norms.owned_pieces(self.sync.store, self.sync.buckets, set(params))

    def _shards_if_any(self, optimizer: Optimizer) -> list[Tensor] | None:
        return self._shards(parameters_of(optimizer)) if self.in_shards else None

    # Checkpoints

    @override
    def load_optimizer(self, optimizer: Optimizer, state: Mapping[str, Any]) -> None:
        if not self.update.covers(optimizer):
            return super().load_optimizer(optimizer, state)
        if state["state"]:  # else the first backward pass can still choose the buckets' order
            self.sync.place()
        sharded_state.load_state(optimizer, state, self.sync.buckets)

"""Runs the user's optimizer on this rank's shards alone.

The optimizer keeps its parameter objects and groups. Only between its own step hooks do they point at the owned
slices, so closures, clipping, schedulers and other hooks all see whole parameters.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_coll.engines.gradients.buckets import Bucket
from lightning_coll.engines.gradients.flat_weights import FlatWeights
from lightning_coll.engines.gradients.replicas import parameters_of
from lightning_coll.engines.gradients.sharded_state import shard_state
from lightning_coll.engines.gradients.stores import drop_gradients
from lightning_coll.engines.gradients.synchronizer import Synchronizer


def has_foreign_hooks(optimizer: Optimizer) -> bool:
    """Whether other code has step hooks on ``optimizer``."""
    tables = [getattr(optimizer, f"_optimizer_step_{when}_hooks", {}) for when in ("pre", "post")]
    return any(not isinstance(getattr(hook, "__self__", None), ShardedUpdate) for t in tables for hook in t.values())


class ShardedUpdate:
    def __init__(self, sync: Synchronizer, stay_put: Collection[Tensor], overlap: bool) -> None:
        self._sync = sync
        self._buckets = sync.buckets
        self._stay_put = stay_put
        self._overlap = overlap
        self._weights: dict[Bucket, FlatWeights] = {}
        self._hooks: dict[Optimizer, tuple[Any, Any, Any]] = {}
        self._targets: dict[Optimizer, tuple[int, list[Bucket]]] = {}
        self._open: list[tuple[FlatWeights, list[Tensor | None]]] = []
        self._depth = 0

    def attach(self, optimizer: Optimizer) -> None:
        """Shard ``optimizer``'s steps. Call again whenever its parameters have changed."""
        self._targets.pop(optimizer, None)
        if optimizer not in self._hooks:
            before = optimizer.register_step_pre_hook(self._before_step)
            after = optimizer.register_step_post_hook(self._after_step)
            # State that user code loads may be whole.
            self._hooks[optimizer] = before, after, optimizer.register_load_state_dict_post_hook(self.attach)

    def covers(self, optimizer: Optimizer) -> bool:
        return optimizer in self._hooks

    def stay_innermost(self, optimizer: Optimizer) -> None:
        """Keep our hooks between the user's, whenever those were added."""
        if optimizer in self._hooks:
            before, after, _ = self._hooks[optimizer]
            before.hooks_dict_ref().move_to_end(before.id)
            after.hooks_dict_ref().move_to_end(after.id, last=False)

    def finish(self) -> None:
        """Wait for the weights that are still on their way."""
        for weights in reversed(self._weights.values()):
            weights.finish()

    def restore(self) -> list[FlatWeights]:
        """Make parameters and gradients whole again, also after a step that raised."""
        opened, self._open, self._depth = self._open, [], 0
        for weights, gradients in opened:
            drop_gradients(weights.bucket.params)
            weights.close()
            for param, gradient in zip(weights.bucket.params, gradients, strict=True):
                if gradient is not None:
                    param.grad = gradient
        return [weights for weights, _ in opened]

    def close(self) -> None:
        self.restore()
        self._targets.clear()
        while self._hooks:
            for hook in self._hooks.popitem()[1]:
                hook.remove()
        while self._weights:
            self._weights.popitem()[1].dissolve()

    def _before_step(self, optimizer: Optimizer, args: tuple, kwargs: dict) -> tuple[tuple, dict] | None:
        self._depth += 1
        if self._depth > 1:  # a subclass's call of super().step()
            return None
        closure = kwargs.get("closure") or next(iter(args[1:]), None)
        with torch.enable_grad():
            loss = closure() if closure else None
        self._narrow(optimizer)
        return (args[:1], {**kwargs, "closure": lambda: loss}) if closure else None

    @torch.no_grad()
    def _narrow(self, optimizer: Optimizer) -> None:
        self.finish()
        for bucket in self._buckets_of(optimizer):
            if bucket not in self._weights:  # one at a time, or all the weights would exist twice
                self._weights[bucket] = FlatWeights(bucket, self._sync.store.summation, self._stay_put)
            weights, params, owned = self._weights[bucket], bucket.params, self._sync.store.owned(bucket)
            self._open.append((weights, [param.grad for param in params]))
            drop_gradients(params)
            weights.open()
            for param, piece in zip(params, owned[1] if owned else (), strict=False):
                if piece is not None:
                    param.grad = piece

    @torch.no_grad()
    def _after_step(self, *_: Any) -> None:
        self._depth -= 1
        if self._depth > 0:
            return
        updated = self.restore()[::-1]  # the order in which the next forward pass needs them
        for weights in updated:
            weights.share()
        for weights in updated:
            weights.finish_on_first_use() if self._overlap else weights.finish()

    def _buckets_of(self, optimizer: Optimizer) -> list[Bucket]:
        if self._targets.get(optimizer, (None,))[0] != len(self._buckets):
            shard_state(optimizer, self._buckets)
            params = set(parameters_of(optimizer))
            buckets = [bucket for bucket in self._buckets if not params.isdisjoint(bucket.params)]
            self._targets[optimizer] = len(self._buckets), buckets
        return self._targets[optimizer][1]

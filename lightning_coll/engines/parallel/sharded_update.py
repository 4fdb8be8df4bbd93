"""Runs the user's optimizer on this rank's shards alone.

The optimizer keeps its parameter objects and groups. Only between its own step hooks do they point at the owned
slices, so closures, clipping, schedulers and other hooks all see whole parameters.
"""

from collections.abc import Callable
from itertools import repeat
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_coll.engines.parallel.buckets import Bucket
from lightning_coll.engines.parallel.master_update import StandIns
from lightning_coll.engines.parallel.masters import Masters, needs_master
from lightning_coll.engines.parallel.options import ParallelOptions
from lightning_coll.engines.parallel.param_buffer import ParamBuffer
from lightning_coll.engines.parallel.reducer import Reducer
from lightning_coll.engines.parallel.replicas import parameters_of
from lightning_coll.engines.parallel.shardable import (
    GraphWatch,
    immovable,
    is_compiled,
    is_elementwise,
    needs_whole_tensors,
    unshardable,
)
from lightning_coll.engines.parallel.sharded_state import StateGuard, check_joinable, guard_of, is_sharded, shard_state
from lightning_coll.engines.parallel.state_dtypes import wrapped_optimizers
from lightning_coll.engines.parallel.whole_tensors import WholeTensors
from lightning_coll.process.garbage import collector_paused
from lightning_coll.process.logs import get_logger

log = get_logger(__name__)


def has_foreign_hooks(optimizer: Optimizer) -> bool:
    """Whether other code has step hooks on ``optimizer``."""
    tables = [getattr(optimizer, f"_optimizer_step_{when}_hooks", {}) for when in ("pre", "post")]
    return any(not isinstance(getattr(hook, "__self__", None), ShardedUpdate) for t in tables for hook in t.values())


class ShardedUpdate:
    def __init__(
        self,
        reducer: Reducer,
        module: nn.Module,
        options: ParallelOptions,
        failing: Callable[[], bool],
        masters: Masters | None,
    ) -> None:
        self._reducer = reducer
        self._masters, self._stand_ins = masters, StandIns()
        self._to_round: list[tuple[Tensor, Tensor]] = []
        """The shards of weights and of their masters, in the current step."""
        self._buckets = reducer.buckets
        self._stay_put = immovable(module)
        self._graphs = GraphWatch(module)
        self._has_graphs = False
        self._failing = failing
        self._guards: dict[Optimizer, StateGuard] = {}
        self._stepping: Optimizer | None = None
        self._options = options
        self._overlap = options.overlap_param_gather and not is_compiled(module)
        if options.overlap_param_gather and not self._overlap and self._buckets.rank == 0:
            log.info("overlap_param_gather is off: compiled code cannot wait for a weight that is still on its way.")
        self._weights: dict[Bucket, ParamBuffer] = {}
        self._hooks: dict[Optimizer, tuple[Any, Any]] = {}
        self._targets: dict[Optimizer, tuple[int, list[Bucket]]] = {}
        self._whole: dict[Optimizer, WholeTensors] = {}
        self._open: list[tuple[ParamBuffer, list[Tensor | None]]] = []
        self._checked: set[Optimizer] = set()
        self._depth = 0

    def try_attach(self, optimizer: Optimizer) -> str:
        """``attach``, or return why it must run replicated."""
        name, params, reducer = type(optimizer).__name__, parameters_of(optimizer), self._reducer
        if not self.covers(optimizer):
            if wrapped_optimizers(optimizer):
                return "it wraps another optimizer"
            is_whole = needs_whole_tensors(optimizer, self._options.whole_tensor_optimizers or ())
            if not is_whole and not is_elementwise(optimizer, self._options.elementwise_optimizers or ()):
                return (
                    f"it is not known to be safe to shard. Pass elementwise_optimizers=[{name!r}] if it updates each "
                    f"element on its own, or whole_tensor_optimizers=[{name!r}] if it so updates each tensor"
                )
            if on_host := [param for param in params if param in reducer.on_host and param.requires_grad]:
                return f"{reducer.on_host[on_host[0]]!r} is in host memory"
            if reason := unshardable(params, reducer.names):
                return reason
            if is_whole:
                self._buckets.keep_whole(optimizer)
        self.attach(optimizer)
        return ""

    def attach(self, optimizer: Optimizer) -> None:
        """Shard ``optimizer``'s steps. Call again whenever its parameters have changed."""
        self._targets.pop(optimizer, None)
        if optimizer not in self._hooks:
            before = optimizer.register_step_pre_hook(self._before_step)
            after = optimizer.register_step_post_hook(self._after_step)
            self._hooks[optimizer] = before, after
        self.guard(optimizer)

    def guard(self, optimizer: Optimizer) -> StateGuard:
        guard = self._guards[optimizer] = guard_of(optimizer)
        guard.may_be_alone = self._failing
        return guard

    def covers(self, optimizer: Optimizer) -> bool:
        return optimizer in self._hooks

    def stay_innermost(self, optimizer: Optimizer) -> None:
        """Keep our hooks between the user's, whenever those were added."""
        if optimizer in self._hooks:
            before, after = self._hooks[optimizer]
            before.hooks_dict_ref().move_to_end(before.id)
            after.hooks_dict_ref().move_to_end(after.id, last=False)

    def finish(self) -> None:
        """Wait for the weights that are still on their way."""
        for weights in reversed(self._weights.values()):
            weights.finish()

    def restore(self) -> list[ParamBuffer]:
        """Make parameters and gradients whole again, also after a step that raised."""
        opened, self._open, self._depth = self._open, [], 0
        stepping, self._stepping = self._stepping, None
        if stepping is not None:
            stepping.state = self._guards[stepping]  # type: ignore[assignment]
            if stepping in self._whole:
                self._whole[stepping].restore()
        self._stand_ins.remove()
        self._to_round = []
        for weights, gradients in opened:
            weights.close()
            for param, gradient in zip(weights.bucket.params, gradients, strict=True):
                param.grad = gradient
        return [weights for weights, _ in opened]

    def close(self) -> None:
        self.restore()
        self._targets.clear()
        self._whole.clear()
        self._checked.clear()
        while self._guards:
            self._guards.popitem()[1].may_be_alone = lambda: True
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
        self._has_graphs = self._graphs.any_captured()
        buckets, whole = self._buckets_of(optimizer), self._whole.get(optimizer)
        if self._masters:
            self._masters.take_loaded(param for bucket in buckets for param in bucket.params)
        optimizer.state, self._stepping = self.guard(optimizer).held, optimizer  # type: ignore[assignment]
        for bucket in buckets:
            if bucket not in self._weights:  # one at a time, or all the weights would exist twice
                with collector_paused():
                    self._weights[bucket] = ParamBuffer(bucket, self._reducer.grads.comm_hook, self._stay_put)
            weights, params, owned = self._weights[bucket], bucket.params, self._reducer.grads.owned(bucket)
            self._open.append((weights, [param.grad for param in params]))
            weights.open(may_move=not self._has_graphs)
            has_masters = self._masters is not None and self._show_masters(weights, self._masters)
            for param, piece in zip(params, owned[1] if owned else repeat(None), strict=False):
                param.grad = piece
            if whole:
                shard = owned[0] if owned and self._reducer.grads.is_sharded else None
                whole.open(bucket, None if has_masters else weights.flat, self._open[-1][1], shard)
        if whole:
            whole.narrow_groups(optimizer)

    def _show_masters(self, weights: ParamBuffer, masters: Masters) -> bool:
        if not needs_master(weights.flat):
            return False
        bucket, rounded = weights.bucket, weights.bucket.shard_of(weights.flat)
        shard, pieces = masters.shard(bucket, rounded)
        self._to_round.append((rounded, shard))
        nothing = shard[:0]
        for param, piece in zip(bucket.params, pieces, strict=True):
            self._stand_ins.put(param, nothing if piece is None else piece)
        return True

    @torch.no_grad()
    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._depth -= 1
        if self._depth > 0:
            return
        if optimizer in self._whole:
            self._whole[optimizer].give_back()
        for rounded, shard in self._to_round:
            rounded.copy_(shard)
        updated = self.restore()[::-1]  # the order in which the next forward pass needs them
        for weights in updated:
            weights.share()
        for weights in updated:
            weights.finish_on_first_use() if self._overlap and not self._has_graphs else weights.finish()
        if optimizer not in self._checked:
            self._checked.add(optimizer)
            check_joinable(optimizer, self._buckets)

    def _buckets_of(self, optimizer: Optimizer) -> list[Bucket]:
        # User code may have read or loaded the state, which is whole then.
        if self._targets.get(optimizer, (None,))[0] != len(self._buckets) or not is_sharded(optimizer):
            shard_state(optimizer, self._buckets)
            params = set(parameters_of(optimizer))
            buckets = [bucket for bucket in self._buckets if not params.isdisjoint(bucket.params)]
            self._targets[optimizer] = len(self._buckets), buckets
            if (owners := self._buckets.owners_of(optimizer)) is not None:
                comm, in_place = self._reducer.grads.comm_hook.comm, not self._options.compression
                self._whole[optimizer] = WholeTensors(buckets, owners, comm, in_place)
        return self._targets[optimizer][1]

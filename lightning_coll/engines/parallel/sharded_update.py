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

from lightning_coll.engines.parallel import wrappers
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
    shares_an_eps,
    unshardable,
)
from lightning_coll.engines.parallel.sharded_state import StateGuard, check_joinable, guard_of, is_sharded, shard_state
from lightning_coll.engines.parallel.state_dtypes import wrapped_optimizers
from lightning_coll.engines.parallel.whole_tensors import Held, WholeTensors
from lightning_coll.errors import ConfigError
from lightning_coll.process.garbage import collector_paused
from lightning_coll.process.logs import get_logger
from lightning_coll.ranks import get_global_rank

log = get_logger(__name__)


def has_foreign_hooks(optimizer: Optimizer) -> bool:
    """Whether other code has step hooks on ``optimizer``."""
    tables = [getattr(optimizer, f"_optimizer_step_{when}_hooks", {}) for when in ("pre", "post")]
    return any(not isinstance(getattr(hook, "__self__", None), ShardedUpdate) for t in tables for hook in t.values())


def _declaration(kind: str, optimizer: Optimizer) -> str:
    return f"{kind}_optimizers=[{type(optimizer).__name__!r}]"


def _once(loss: Any, optimizer: Optimizer) -> Callable[[], Any]:
    """Stands in for the closure, which has run already: it needs whole parameters."""
    losses = [loss]

    def closure() -> Any:
        if not losses:
            raise ConfigError(
                f"Rank {get_global_rank()}: {type(optimizer).__name__} calls its closure again, which a sharded step "
                "cannot do. Take the class out of elementwise_optimizers and whole_tensor_optimizers."
            )
        return losses.pop()

    return closure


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
        self._memory: list[tuple[Tensor, Tensor]] = []
        """What each parameter is to update, for an optimizer that may assign ``param.data`` instead."""
        self._checked: set[Optimizer] = set()
        self._depth = 0

    def try_attach(self, optimizer: Optimizer) -> str:
        """``attach``, or return why it must run replicated."""
        if not self.covers(optimizer):
            parts, is_declared = wrapped_optimizers(optimizer), self._is_whole(optimizer)
            if parts and not is_declared:
                return f"it wraps other optimizers. To shard those, pass {_declaration('whole_tensor', optimizer)}"
            if parts and not wrappers.lends_its_state(optimizer):
                if reason := wrappers.inseparable(optimizer) or self._objection(parts):
                    return reason
                wrappers.take_apart(optimizer)
            elif reason := self._objection([optimizer]):
                return reason
        for part in wrappers.parts_of(optimizer):
            self.attach(part)
        return ""

    def _is_whole(self, optimizer: Optimizer) -> bool:
        return needs_whole_tensors(optimizer, self._options.whole_tensor_optimizers or ())

    def _objection(self, optimizers: list[Optimizer]) -> str:
        for optimizer in optimizers:
            if not (self._is_whole(optimizer) or is_elementwise(optimizer, self._options.elementwise_optimizers or ())):
                return (
                    f"it is not known to be safe to shard. Pass {_declaration('elementwise', optimizer)} if that class "
                    f"updates each element by itself, or {_declaration('whole_tensor', optimizer)} if each tensor"
                )
            if shares_an_eps(optimizer):
                return "a group's tensors differ in dtype, and the first decides on eps. Give each dtype its own group"
        params, reducer = [param for optimizer in optimizers for param in parameters_of(optimizer)], self._reducer
        if on_host := [param for param in params if param in reducer.on_host and param.requires_grad]:
            return f"{reducer.on_host[on_host[0]]!r} is in host memory"
        return unshardable(params, reducer.names)

    def attach(self, optimizer: Optimizer) -> None:
        """Shard ``optimizer``'s steps. Call again whenever its parameters have changed."""
        self._targets.pop(optimizer, None)
        if optimizer not in self._hooks:
            before = optimizer.register_step_pre_hook(self._before_step)
            after = optimizer.register_step_post_hook(self._after_step)
            self._hooks[optimizer] = before, after
            if self._is_whole(optimizer):
                self._buckets.keep_whole(optimizer)
        self.guard(optimizer)

    def guard(self, optimizer: Optimizer) -> StateGuard:
        guard = self._guards[optimizer] = guard_of(optimizer)
        guard.may_be_alone = self._failing
        return guard

    def covers(self, optimizer: Optimizer) -> bool:
        return all(part in self._hooks for part in wrappers.parts_of(optimizer))

    def stay_innermost(self, optimizer: Optimizer) -> None:
        """Keep our hooks between the user's, whenever those were added."""
        for before, after in filter(None, map(self._hooks.get, wrappers.parts_of(optimizer))):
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
        self._to_round, self._memory = [], []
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

    @torch.compiler.disable
    def _before_step(self, optimizer: Optimizer, args: tuple, kwargs: dict) -> tuple[tuple, dict] | None:
        self._depth += 1
        if self._depth > 1:  # a subclass's call of super().step()
            return None
        closure = kwargs.get("closure") or next(iter(args[1:]), None)
        with torch.enable_grad():
            loss = closure() if closure else None
        self._narrow(optimizer)
        return (args[:1], {**kwargs, "closure": _once(loss, optimizer)}) if closure else None

    @torch.no_grad()
    def _narrow(self, optimizer: Optimizer) -> None:
        self.finish()
        self._has_graphs = self._graphs.any_captured()
        buckets, whole = self._buckets_of(optimizer), self._whole.get(optimizer)
        if self._masters:
            self._masters.take_loaded(param for bucket in buckets for param in bucket.params)
        optimizer.state, self._stepping = self.guard(optimizer).held, optimizer  # type: ignore[assignment]
        held: dict[Bucket, Held] = {}
        for bucket in buckets:
            if bucket not in self._weights:  # one at a time, or all the weights would exist twice
                with collector_paused():
                    self._weights[bucket] = ParamBuffer(bucket, self._reducer.grads.comm_hook, self._stay_put)
            weights, params, owned = self._weights[bucket], bucket.params, self._reducer.grads.owned(bucket)
            self._open.append((weights, [param.grad for param in params]))
            weights.open(may_move=not self._has_graphs)
            masters = self._show_masters(weights, self._masters) if self._masters else None
            for param, piece in zip(params, owned[1] if owned else repeat(None), strict=False):
                param.grad = piece
            if whole:
                shard, flat = (bucket.shard_of(weights.flat), weights.flat) if masters is None else (masters, None)
                gradient_shard = owned[0] if owned and self._reducer.grads.is_sharded else None
                held[bucket] = Held(shard, flat, self._open[-1][1], gradient_shard)
        if whole:
            whole.borrow(optimizer, held)
        if not (is_elementwise(optimizer) or needs_whole_tensors(optimizer)):
            self._memory = [(param, param.data) for param in parameters_of(optimizer)]

    def _show_masters(self, weights: ParamBuffer, masters: Masters) -> Tensor | None:
        """Returns their shard, if the bucket has any."""
        if not needs_master(weights.flat):
            return None
        bucket, rounded = weights.bucket, weights.bucket.shard_of(weights.flat)
        shard, pieces = masters.shard(bucket, rounded)
        self._to_round.append((rounded, shard))
        nothing = shard[:0]
        for param, piece in zip(bucket.params, pieces, strict=True):
            self._stand_ins.put(param, nothing if piece is None else piece)
        return shard

    @torch.compiler.disable
    @torch.no_grad()
    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._depth -= 1
        if self._depth > 0:
            return
        for param, data in self._memory:
            if param.data_ptr() != data.data_ptr():
                param.data = data.copy_(param)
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

"""Decides when the reducer runs, and whether gradients and optimizers are sharded: every mode but torch's wrapper."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_coll.comm.control import ControlChannel
from lightning_coll.comm.groups import groups
from lightning_coll.engines.parallel import norms, replicas, sharded_state, wrappers
from lightning_coll.engines.parallel.all_ranks import all_come, meet_to_read
from lightning_coll.engines.parallel.autograd import around_each_backward
from lightning_coll.engines.parallel.buckets import USUAL_MB, Buckets, SparseGradient
from lightning_coll.engines.parallel.comm_hooks import CommHook
from lightning_coll.engines.parallel.grad_buffer import FullGradBuffer
from lightning_coll.engines.parallel.grad_sync import GradSync
from lightning_coll.engines.parallel.invariance import InvariantBuffers, refuse
from lightning_coll.engines.parallel.master_update import MasterUpdate
from lightning_coll.engines.parallel.masters import masters_of
from lightning_coll.engines.parallel.options import LoopTraits, ParallelOptions
from lightning_coll.engines.parallel.reducer import Reducer
from lightning_coll.engines.parallel.replicas import parameters_of
from lightning_coll.engines.parallel.sharded_grad_buffer import GatheredGradBuffer, ShardedGradBuffer
from lightning_coll.engines.parallel.sharded_update import ShardedUpdate, has_foreign_hooks
from lightning_coll.engines.parallel.state_dtypes import wrapped_optimizers
from lightning_coll.errors import CollError, ConfigError
from lightning_coll.process.call_site import user_line
from lightning_coll.process.logs import get_logger
from lightning_coll.process.versions import SCRIPT_MODULE
from lightning_coll.ranks import get_global_rank

log = get_logger(__name__)

_KEEP_WHOLE = "set reads_gradients = True on the LightningModule"
# An idle rank cannot know the dtype in which the others will average their losses, so they send its position here.
_LOSS_DTYPES = (None, torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Pass(Enum):
    """What becomes of one backward pass's gradients."""

    KEEP = auto()
    """They stay on this rank."""
    SEND = auto()
    """They are summed, but nobody may look yet."""
    PUBLISH = auto()


class BucketedSync(GradSync):
    """Sharding falls back to whole gradients for code that reads them, and to whole state for optimizers that need it.

    Under ``invariant``, every micro-batch's gradient goes to the owner of each shard, who adds them in their global
    order. Shard cuts are aligned, so a sharded update has the same bits too.
    """

    def __init__(
        self,
        module: nn.Module,
        options: ParallelOptions,
        device: torch.device,
        loop: LoopTraits,
        comm_hook: CommHook,
        control: ControlChannel,
        on_bare_step: Callable[[Optimizer], None],
    ) -> None:
        super().__init__(comm_hook.comm, control, device)
        self._module, self._options, self._loop, self._comm_hook = module, options, loop, comm_hook
        self._on_bare_step = on_bare_step
        self._outline: list[tuple[Optimizer, list[int]]] = []
        self._rounds: dict[Optimizer, int] = {}
        self._hooks = ExitStack()
        self._said: set[str] = set()
        self._batches = 0
        self._ranks = groups.world.size
        self._stepping = self._window_opens = self.is_idle = False
        self.invariance = InvariantBuffers(module, self.comm) if options.invariant else None
        # An all-reduce can take a tree. Slices go round a ring, or to each rank in turn.
        in_slices = options.grad_sync == "reduce_scatter" or options.invariant or comm_hook.is_relayed
        buckets = Buckets(options.bucket_mb, self.comm.rank, self.comm.size, self._ranks if in_slices else 1)
        self.reducer = Reducer(buckets, FullGradBuffer(comm_hook), control)
        self.reducer.track(replicas.shared_parameters(module), lambda _: None)
        self.reducer.module_hooks = [layer._backward_hooks for layer in module.modules()]
        self.update: ShardedUpdate | None = None
        masters = masters_of(module) if options.master_weights else None
        if options.grad_sync == "reduce_scatter":
            self.update = ShardedUpdate(self.reducer, module, options, loop.is_failing, masters)
        self.master_update: MasterUpdate | None = None
        if masters:
            self.master_update = MasterUpdate(masters, self.update.covers if self.update else lambda _: False)
            self.master_update.widen_gradients(self.reducer.names)
        # A lone rank too sums in the invariant order, and its sharded update too reads from the buckets.
        self._reduces = self.comm.size > 1 or options.invariant or self.update is not None

    # Start and end

    def start(self, optimizers: Sequence[Optimizer]) -> None:
        """Choose where the summed gradients go."""
        is_reader = self._loop.is_manual() and not self._loop.shards_when_manual
        readers = [*self._loop.gradient_readers, *["manual optimization"] * is_reader]
        readers += ["a step hook on the optimizer"] * any(map(has_foreign_hooks, optimizers))
        self.follow(optimizers)
        may_shard = self.update is not None and all(map(self.update.covers, optimizers))
        if may_shard and readers:
            size = sum(p.numel() * (p.grad_dtype or p.dtype).itemsize for p in self.reducer.names if p.requires_grad)
            self._say(
                f"Whole gradients are kept for {', '.join(readers)}: {size / 2**20:.1f} MiB per rank and 1.5 times "
                "the traffic. Optimizer state is still sharded. A module or callback that never touches .grad may set "
                "reads_gradients = False."
            )
        self._choose_buffer(sharded=may_shard and not readers)

    def _choose_buffer(self, sharded: bool) -> None:
        if sharded or self.invariance:
            kind = ShardedGradBuffer if sharded else GatheredGradBuffer
            self.reducer.use_buffer(kind(self._comm_hook, self.reducer.buckets.capacity_bytes, self._read_gradients))
        else:
            self.reducer.use_buffer(FullGradBuffer(self._comm_hook))

    def close(self, keep_last: bool, keep_graphs: bool) -> None:
        self._hooks.close()
        if self.invariance:
            self.invariance.statistics.stop()
        if self.update:
            self.update.close()
        self.reducer.close(keep_last)
        if self.master_update:
            scripted = [layer for layer in self._module.modules() if isinstance(layer, SCRIPT_MODULE)]
            in_python = self.reducer.names.keys() - {param for layer in scripted for param in layer.parameters()}
            self.master_update.close(renewable=() if keep_graphs else in_python)
        self._comm_hook.close()

    def _say(self, message: str, level: int = logging.INFO, speaker: int = 0) -> None:
        if message not in self._said and get_global_rank() == speaker:
            self._said.add(message)
            log.log(level, message)

    # Optimizers

    @override
    def follow(self, optimizers: Sequence[Optimizer]) -> None:
        outline = [(o, list(map(id, parameters_of(o)))) for o in optimizers]
        if outline == self._outline:
            return
        self._outline, reducer = outline, self.reducer
        names = replicas.trained_parameters(self._module, optimizers if self._loop.shares_outsiders else ())
        on_host = {param: name for param, name in names.items() if self._cannot_carry(param)}
        if self.invariance and any(param.requires_grad for param in on_host):
            refuse("a trained tensor in host memory", "Make it an nn.Parameter of the module")
        reducer.on_host = {} if self.invariance else on_host
        replicas.broadcast([p for p in names if p not in reducer.names], groups.world.comm, "new parameters")
        holders: dict[int, int] = {}  # one bit for each optimizer
        parts = [part for optimizer in optimizers for part in wrapped_optimizers(optimizer)] if self.update else []
        for number, holder in enumerate([*optimizers, *parts]):
            holders |= {id(param): holders.get(id(param), 0) | 1 << number for param in parameters_of(holder)}
        reducer.track(names, lambda param: holders.get(id(param), 0))
        if self.master_update:
            self.master_update.widen_gradients(names)
            masters_of(self._module).watch(self._module)
        for optimizer in optimizers:
            takes_hooks = hasattr(optimizer, "_optimizer_step_pre_hooks")  # a wrapper may skip Optimizer.__init__
            if optimizer not in self._rounds and self._loop.is_manual() and takes_hooks:
                self._hooks.enter_context(optimizer.register_step_pre_hook(self._before_step))
            self._rounds.setdefault(optimizer, reducer.rounds)
            if self.update and (reason := self.update.try_attach(optimizer)):
                name = type(optimizer).__name__
                self._say(f"{name} runs replicated, with whole gradients and state on every rank: {reason}.")
                if reducer.grads.is_sharded:
                    self._choose_buffer(sharded=False)
            if self.master_update:
                self.master_update.attach(optimizer, names)

    def _cannot_carry(self, param: Tensor) -> bool:
        """Whether it is in host memory, where NCCL cannot reach it."""
        return param.is_cpu and self.device.type != "cpu"

    # The backward pass

    def begin_batch(self, opens_window: bool) -> None:
        self._window_opens, self._batches = opens_window, self._batches + 1
        self.reducer.begin_batch()

    def all_are_idle(self) -> bool:
        """Once the gradients are averaged: whether there are none, as when one process has no loss."""
        reducer = self.reducer
        return self.is_idle and not reducer.grads.has_gradients() and all(p.grad is None for p in reducer.names)

    @override
    def backward(self, loss: Tensor, run: Callable[[], object]) -> None:
        for optimizer, _ in self._outline if self._loop.is_manual() else ():  # user code may step it past us
            self._stay_innermost(optimizer)
        if not self._reduces:
            return super().backward(loss, run)
        reducer = self.reducer
        if self._window_opens:
            self._open_window()
        kind = self._while_accumulating() if self.accumulating else Pass.PUBLISH
        self.ends_in_local_pass = kind is Pass.KEEP
        if self.is_idle:
            self._check_idle_rank_is_not_needed()
        reducer.loss_code = 0 if self.is_idle or loss.dtype not in _LOSS_DTYPES else _LOSS_DTYPES.index(loss.dtype)
        may_keep = kind is Pass.SEND and not self.invariance
        start = partial(reducer.start, loss, may_keep, may_skip=kind is Pass.PUBLISH and self._loop.is_manual())
        try:
            if kind is Pass.KEEP:
                reducer.defer(loss)
                run()
            elif self._loop.own_backward:
                with around_each_backward(loss, start, lambda: self._finish(kind)):
                    run()
            else:
                start()
                if self.master_update and isinstance(reducer.grads, ShardedGradBuffer):
                    run = self.master_update.without_casts(loss, reducer.grads, reducer.buckets)(run)
                run()
                self._finish(kind)
        except BaseException as error:
            reducer.abandon()
            if isinstance(error, SparseGradient):
                raise self._refusal(error) from None
            raise

    def _open_window(self) -> None:
        self._window_opens = False
        self.reducer.grads.clear()
        if self.invariance:
            self.invariance.statistics.forget()
            for param in self.reducer.names:  # every rank would add what was left
                param.grad = None

    def _while_accumulating(self) -> Pass:
        if self.invariance or (self.reducer.grads.is_sharded and self._options.shard_gradients):
            return Pass.SEND
        return Pass.PUBLISH if self._loop.reads_each_pass and not self._loop.is_manual() else Pass.KEEP

    def _check_idle_rank_is_not_needed(self) -> None:
        """Its buckets would meet the collectives of the others' backward passes. If all are idle, there are none."""
        count = self.reducer.others.in_last_backward
        if count is None:
            count = sum(isinstance(layer, nn.SyncBatchNorm) and layer.training for layer in self._module.modules())
        if count and not all_come(self.control, f"idle in batch {self._batches}"):
            raise CollError(
                f"Rank {get_global_rank()}: training_step returned None, but the other ranks need this one "
                "for the collectives in their backward pass, such as SyncBatchNorm's. Return loss * 0 instead."
            )

    def _finish(self, kind: Pass) -> None:
        reducer = self.reducer
        if not self.is_idle:
            reducer.others.end_backward()
        came_late = reducer.finish() if kind is Pass.PUBLISH else reducer.finish_partly()
        if came_late and self.invariance:
            cause = "a parameter that gets its gradient in several parts, as under reentrant activation checkpointing"
            refuse(cause, "Pass use_reentrant=False to checkpoint()")
        if came_late and kind is Pass.PUBLISH:  # else they leave with the next pass
            reducer.settle()

    def _refusal(self, sparse: SparseGradient) -> ConfigError:
        return ConfigError(
            f"Rank {get_global_rank()}: the gradient of {self.reducer.names[sparse.args[0]]!r} is sparse, and "
            "does not fit a flat bucket. Use CollStrategy(grad_sync='torch_ddp'), or build the layer with sparse=False."
        )

    # The update

    @contextmanager
    def stepping(self, optimizer: Optimizer) -> Iterator[None]:
        threads, self._stepping = torch.get_num_threads(), True
        self._stay_innermost(optimizer)
        try:
            yield
        finally:
            self._stepping = False
            if self.master_update:
                self.master_update.restore()
            if self.update:
                self.update.restore()
            if self.invariance and threads > 1:
                torch.set_num_threads(threads)

    def _stay_innermost(self, optimizer: Optimizer) -> None:
        if self.update:
            self.update.stay_innermost(optimizer)
        if self.master_update:
            self.master_update.stay_innermost()

    @torch.compiler.disable
    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        if not self._stepping:  # user code has called the optimizer itself
            self._on_bare_step(optimizer)

    @override
    def before_update(self, optimizer: Optimizer) -> None:
        if self.invariance and self._stepping and torch.get_num_threads() > 1:
            torch.set_num_threads(1)  # threads cut a tensor where its length says, and cuts change bits
        self.settle(optimizer)
        self._rounds[optimizer] = self.reducer.rounds

    def settle(self, optimizer: Optimizer | None) -> None:
        """Average the gradients that have come since the last round, if there are any."""
        if self._reduces and self._holds_local_gradients(optimizer):
            if self.invariance and self.reducer.has_local:
                refuse("a backward pass after the step's last micro-batch", "Add that loss to training_step's")
            try:
                self.reducer.settle()
            except SparseGradient as sparse:
                raise self._refusal(sparse) from None
        self.ends_in_local_pass = False

    def _holds_local_gradients(self, optimizer: Optimizer | None) -> bool:
        """Given the ``optimizer`` that is about to step, it also counts if no pass was averaged since its last step."""
        reducer = self.reducer
        if not self._loop.is_manual() and (optimizer is None or not self._loop.own_backward):
            return not reducer.is_settled
        # Here user code may also assign gradients itself, and on some ranks only.
        no_pass = optimizer is not None and reducer.rounds == self._rounds.get(optimizer)
        local = not reducer.is_settled or no_pass or reducer.holds_assigned_gradients()
        return bool(self.control.all_max("clip_gradients" if optimizer is None else "optimizer step", [local])[0])

    def agreed_loss(self, loss: Any) -> Any:
        """``loss`` in the dtype of the ranks that had one, or None if none had."""
        code = self.reducer.loss_code
        if not code and self.all_are_idle():
            self._say(
                "training_step returned None on every rank, so this step trains nothing. If that is not on purpose, "
                "return the loss.",
                logging.WARNING,
                speaker=self.control.ranks[0],
            )
            return None
        if code and isinstance(loss, Tensor) and not self._loop.is_manual():
            return loss.to(_LOSS_DTYPES[code])
        return loss

    @override
    def share_buffers(self, buffers: replicas.SharedBuffers) -> None:
        if not self.invariance:  # else they are equal already
            super().share_buffers(buffers)

    # Sharded gradients

    def shards(self, params: list[Tensor]) -> list[Tensor]:
        return norms.owned_pieces(self.reducer.grads, self.reducer.buckets, set(params))

    def clip_shards(self, params: list[Tensor], norm: Tensor, limit: float) -> None:
        norms.clip(norms.owned_gradients(self.reducer.grads, self.reducer.buckets, set(params)), norm, limit)

    def norm_of(self, shards: list[Tensor]) -> Tensor:
        return (norms.invariant_norm if self.invariance else norms.total_norm)(shards, self.comm, self.device)

    @override
    def grad_norm(self, params: list[Tensor]) -> Tensor:
        if not self.invariance and (self.ends_in_local_pass or not self.reducer.grads.is_sharded):
            return super().grad_norm(params)
        self.reducer.complete_shards(partial(self.control.all_max, "grad_norm"))
        return self.norm_of(self.shards(params))

    def _read_gradients(self) -> None:
        """User code is using a placeholder: give it, and all other parameters, the whole gradient."""
        grads, line = self.reducer.grads, user_line() or "user code"
        assert isinstance(grads, ShardedGradBuffer)
        if self.reducer.in_round or self._loop.is_failing():
            moment = "after an exception" if self._loop.is_failing() else "during backward"
            way_out = "use deterministic=True" if self.invariance and self.accumulating else _KEEP_WHOLE
            raise CollError(
                f"Rank {get_global_rank()}: {line} uses a sharded .grad {moment}, when it cannot be gathered. "
                f"Use it elsewhere, or {way_out}."
            )
        self.reducer.complete_shards(partial(meet_to_read, self.control, ".grad", _KEEP_WHOLE))
        grads.gather(self.control)
        self._say(f"Sharded gradients are gathered for {line}. Every rank holds all of them until the next pass.")

    # State

    @override
    def state_dict(self) -> dict[str, Any]:
        return {
            "buckets": {"mb": self.reducer.buckets.capacity_mb, "ranks": self._ranks, "names": self.reducer.layout()}
        }

    @override
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.reducer.grads.clear()
        if layout := state.get("buckets"):
            # A record without ranks is from a release whose default did not depend on them.
            capacity = self.reducer.buckets.capacity_mb if "ranks" in layout else self._options.bucket_mb or USUAL_MB
            as_is = layout["mb"] == capacity and layout.get("ranks", self._ranks) == self._ranks
            self.reducer.restore_layout(layout["names"], as_is)
        self._comm_hook.load_state_dict(state, self.reducer.names)

    @override
    def load_optimizer(self, optimizer: Optimizer, state: Mapping[str, Any]) -> None:
        if self.update is None or not self.update.covers(optimizer):
            return super().load_optimizer(optimizer, state)
        wrappers.call(optimizer, "load_state_dict", partial(self._load_shares, self.update), state)

    def _load_shares(self, update: ShardedUpdate, optimizer: Optimizer, state: Mapping[str, Any]) -> None:
        if state["state"]:  # else the first backward pass can still choose the buckets' order
            self.reducer.place()
        sharded_state.load_shares(optimizer, state, self.reducer.buckets)
        update.attach(optimizer)

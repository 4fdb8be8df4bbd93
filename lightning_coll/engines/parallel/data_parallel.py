"""Data-parallel training for any loop."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import LBFGS, Optimizer
from typing_extensions import Self

from lightning_coll.comm.backend import Communicator
from lightning_coll.comm.control import ControlChannel
from lightning_coll.comm.groups import groups
from lightning_coll.engines.parallel import norms, own_buffers, replicas, sharded_state
from lightning_coll.engines.parallel.bucketed_sync import BucketedSync
from lightning_coll.engines.parallel.comm_hooks import CommHook, OrderedHook
from lightning_coll.engines.parallel.compression import COMPRESSIONS
from lightning_coll.engines.parallel.digest import tree_digest, without_empty_entries
from lightning_coll.engines.parallel.grad_sync import GradSync
from lightning_coll.engines.parallel.graph_splits import GraphSplits
from lightning_coll.engines.parallel.invariance import refuse, require_equal_buffers
from lightning_coll.engines.parallel.leftovers import drop_leftovers
from lightning_coll.engines.parallel.local_sgd import LocalSGD, site_channels
from lightning_coll.engines.parallel.masters import Masters, masters_of, needs_master
from lightning_coll.engines.parallel.options import LoopTraits, ParallelOptions
from lightning_coll.engines.parallel.shardable import is_elementwise, needs_whole_tensors
from lightning_coll.engines.parallel.state_dtypes import keeping_dtypes
from lightning_coll.engines.parallel.torch_ddp import TorchDDPSync
from lightning_coll.errors import CollError, ConfigError
from lightning_coll.ranks import get_global_rank

Closure = Callable[[], Any]


class _Vetoed(Exception):
    """Leaves the optimizer's step from inside its closure."""


@torch.compiler.disable
def _uncompiled(closure: Closure) -> Any:
    """The optimizer's step may be compiled, and Dynamo cannot trace our collectives."""
    return closure()


class DataParallel:
    """Keeps the ranks' copies of a module in step. Every rank calls the same methods, in the same order::

        with DataParallel(module, [optimizer], options, device) as parallel:
            for batch in batches:
                parallel.begin_batch(opens_window=True)
                with parallel.local_steps(lambda: steps):
                    optimizer.zero_grad()
                    parallel.backward(parallel.model(batch))
                    parallel.clip(optimizer, 1.0)
                    parallel.step(optimizer)
                    steps += 1

    Building it communicates nothing. The methods that give state and norms also work before and after training.
    """

    def __init__(
        self,
        module: nn.Module,
        optimizers: Sequence[Optimizer],
        options: ParallelOptions,
        device: torch.device,
        loop: LoopTraits | None = None,
    ) -> None:
        self.module, self.options, self.device, self.loop = module, options, device, loop or LoopTraits()
        self.optimizers = optimizers
        """They may be replaced, or get new parameters, at any time."""
        self.vetoes: list[Callable[[Optimizer], bool]] = []
        """Asked once the gradients are averaged. True, which must be the answer of every rank, skips the step."""
        self.wrapper: DistributedDataParallel | None = None
        self.local_sgd: LocalSGD | None = None
        self.bucketed: BucketedSync | None = None
        self.sync = self._outside_training()
        self.graph_splits: GraphSplits | None = None
        """To enclose the forward pass of training, wherever buckets of ours leave during backward."""
        self._buffers: replicas.SharedBuffers | None = None
        self._comm_hook: CommHook | None = None
        self._had_group = self._has_ended = self._resumes = False
        # What the state needs after close
        self._last_order: dict[str, Any] = {}
        self._last_names: Mapping[Tensor, str] = {}

    def _outside_training(self) -> GradSync:
        return GradSync(Communicator(None), ControlChannel([0], None), self.device)

    @property
    def masters(self) -> Masters | None:
        return masters_of(self.module) if self.options.master_weights else None

    # Start and end, in the order of a run. ``with`` takes all these steps.

    def __enter__(self) -> Self:
        self.check_module()
        self.setup_module()
        self.setup_optimizers()
        self.start()
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        try:
            if kind is None:
                self.end()
        finally:
            self.close()

    def check_module(self) -> None:
        replicas.check_same_shapes(self.module, groups.world.control, self.options.broadcast_buffers)

    def setup_module(self, wrap: Callable[[dict[str, Any]], DistributedDataParallel] | None = None) -> None:
        """Give all ranks the first one's weights. ``wrap(arguments)`` builds torch's wrapper, if the mode needs it."""
        options, self._had_group = self.options, dist.is_initialized()
        self._buffers = replicas.SharedBuffers(self.module)
        if options.invariant and not options.broadcast_buffers:
            require_equal_buffers(self._buffers, groups.world.control)
        buffers = self._buffers.tensors() if options.broadcast_buffers else []
        replicas.broadcast([*replicas.shared_parameters(self.module), *buffers], groups.world.comm, "first weights")
        if masters := self.masters:
            masters.share(self.module)
        if options.grad_sync == "torch_ddp":
            arguments = options.wrapper_arguments()
            self.wrapper = wrap(arguments) if wrap else DistributedDataParallel(self.module, **arguments)
            self.sync = TorchDDPSync(self.wrapper, self.device, self.loop)

    def setup_optimizers(self, scales_loss: bool = False) -> None:
        """With ``scales_loss``, the caller must put ``unscale_grads`` around its GradScaler's ``_unscale_grads_``."""
        options, world = self.options, groups.world
        drop_leftovers(replicas.trained_parameters(self.module, self.optimizers))
        for optimizer in self.optimizers:
            if options.invariant and isinstance(optimizer, LBFGS):
                refuse("LBFGS, which evaluates only each rank's last batch again", "Use another optimizer")
            sharded_state.unguard(optimizer)  # from an earlier run
        if self.wrapper is not None:
            return
        comm, control = world.comm, world.control
        if options.grad_sync == "local_sgd":
            comm, control = site_channels(options.sites or ())
            self.local_sgd = LocalSGD(self.module, options, self.device, self.loop, control.ranks)
        hook = OrderedHook(comm) if options.invariant else CommHook(comm)
        hook = COMPRESSIONS[options.compression](comm, options) if options.compression else hook
        if scales_loss and hook.has_error_feedback:
            raise ConfigError(
                f"compression={options.compression!r} carries errors from step to step, so a GradScaler must not "
                "rescale them. Use precision='bf16-mixed', or compression='fp16'."
            )
        sync = BucketedSync(self.module, options, self.device, self.loop, hook, control, self._before_update)
        self.sync, self.bucketed, self._comm_hook = sync, sync, hook
        # Splits decide which kernels are fused and in which order gradients are added, so they would change the bits.
        self.graph_splits = GraphSplits(options) if comm.size > 1 and not options.invariant else None
        for optimizer in self.optimizers:  # before user code can keep a reference to the bare state
            if sync.update and (is_elementwise(optimizer) or needs_whole_tensors(optimizer)):
                sync.update.guard(optimizer)

    def start(self) -> None:
        """Training begins, with ``loop`` as it is now."""
        self._buffers = replicas.SharedBuffers(self.module)  # user code may have added some, as quantization does
        if masters := self.masters:
            masters.drop_frozen(self._resumes)
        if self.bucketed:
            self.bucketed.start(self.optimizers)
        if self.local_sgd:
            self.local_sgd.restore_own()
            self.local_sgd.has_begun = True

    def end(self) -> None:
        """Training has ended in good order. Leave the same model on every rank."""
        if self.local_sgd:
            self.local_sgd.borrow_average()
        self.finish_weights()
        self._share_buffers()
        self._has_ended = True

    def close(self) -> None:
        """Leave a plain module. It starts no collective, and may follow a failure at any point."""
        bucketed, has_ended = self.bucketed, self._has_ended
        self._last_order |= self.sync.state_dict()
        self.sync, self._has_ended = self._outside_training(), False
        self.bucketed = self.wrapper = self.graph_splits = self._buffers = None
        self.vetoes.clear()
        if bucketed:
            self._last_names = bucketed.reducer.names
            bucketed.close(keep_last=has_ended and not self.loop.is_failing())
            if masters := self.masters:
                masters.move_to_host()
        if self.local_sgd:
            self.local_sgd.close()

    # One batch

    @property
    def model(self) -> nn.Module:
        """What to call in training. Evaluation calls ``module``, since torch's wrapper communicates as it is called."""
        return self.module if self.wrapper is None else self.wrapper

    def begin_batch(self, opens_window: bool) -> None:
        """``opens_window`` promises that the gradients are zeroed before the next backward pass."""
        if sync := self.bucketed:
            sync.follow(self.optimizers)
            sync.begin_batch(opens_window)
            if sync.invariance and self._buffers:
                sync.invariance.begin_batch(self._buffers)

    def local_steps(self, count: Callable[[], int]) -> AbstractContextManager[None]:
        """Encloses a batch's work. Local SGD averages at its end, if the ``count`` of optimizer steps says so."""
        return self.local_sgd.local_steps(count) if self.local_sgd else nullcontext()

    def loss_or_stand_in(self, loss: Any) -> Any:
        """If one batch may have no loss, all must come here. An idle rank joins the exchange with a constant."""
        if self.bucketed is None:
            return loss
        self.bucketed.is_idle = is_idle = loss is None and not self.loop.is_manual()
        return torch.zeros((), device=self.device, requires_grad=True) if is_idle else loss

    def no_sync(self) -> AbstractContextManager[None]:
        """No optimizer step follows the batches in this block."""
        return self.sync.no_sync()

    def backward(self, loss: Tensor, run: Callable[[], object] | None = None) -> None:
        """Average over the ranks what ``run``, by default ``loss.backward``, computes.

        Under ``invariant`` it is a sum: divide ``loss`` by the number of batches in a step over all ranks.
        """
        self.finish_weights()
        self.sync.backward(loss, run or loss.backward)
        if self.bucketed and self.bucketed.invariance and self._buffers:
            self.bucketed.invariance.end_backward(self._buffers, self.sync.accumulating)

    def sync_gradients(self) -> None:
        """Average what has come since the last exchange, as from a backward pass of user code's own."""
        if self.bucketed:
            self.bucketed.settle(None)

    def grad_norm(self, optimizer: Optimizer | None = None) -> Tensor:
        """The 2-norm of the averaged gradient, of all parameters or of ``optimizer``'s."""
        if optimizer is not None:
            return self.sync.grad_norm(replicas.parameters_of(optimizer))
        return self.sync.grad_norm(list(replicas.trained_parameters(self.module, self.optimizers)))

    @property
    def has_sharded_gradients(self) -> bool:
        """Whether ``param.grad`` is a placeholder."""
        return self.bucketed is not None and self.bucketed.reducer.grads.is_sharded

    def clip(self, optimizer: Optimizer, limit: float, by_value: bool = False) -> None:
        self.sync_gradients()
        if not self.clip_shards(optimizer, limit, by_value):
            clip = nn.utils.clip_grad_value_ if by_value else nn.utils.clip_grad_norm_
            clip(replicas.parameters_of(optimizer), limit)

    def clip_shards(self, optimizer: Optimizer, limit: float, by_value: bool) -> bool:
        """The part of ``clip`` that is ours. Returns False if torch's own function is to do it."""
        sync, sharded = self.bucketed, self.has_sharded_gradients
        if sync is None or not (sharded or (sync.invariance and not by_value)):
            return False
        params = replicas.parameters_of(optimizer)
        shards = sync.shards(params)
        if by_value:
            for shard in shards:
                torch.clamp_(shard, -limit, limit)
        elif sharded:
            sync.clip_shards(params, sync.norm_of(shards), limit)
        else:
            norms.clip([param.grad for param in params if param.grad is not None], sync.norm_of(shards), limit)
        return True

    def unscale_grads(self, whole: Any, optimizer: Optimizer, inverse: Tensor, found: Tensor, *args: Any) -> Any:
        """Lets a GradScaler work on gradients that it cannot see. An overflow in any shard counts on every rank."""
        if self.bucketed is None or not self.has_sharded_gradients:
            return whole(optimizer, inverse, found, *args)
        for shard in self.bucketed.shards(replicas.parameters_of(optimizer)):
            torch._amp_foreach_non_finite_check_and_unscale_([shard], found, inverse)
        self.sync.comm.all_reduce(found.view(1), "overflow check", dist.ReduceOp.MAX).wait()
        return {found.device: found}

    def step(self, optimizer: Optimizer, closure: Closure = lambda: None, run: Callable[..., Any] | None = None) -> Any:
        """``run(closure)``, by default ``optimizer.step``, with the gradients averaged as the closure returns."""
        if self.bucketed is None and self.options.grad_sync != "torch_ddp":
            raise CollError(
                f"Rank {get_global_rank()}: an optimizer steps outside fit, where gradients are not averaged, so the "
                "replicas would drift apart. If that is meant, step self.optimizers(use_pl_optimizer=False)."
            )
        comm = self.bucketed.comm if self.bucketed else groups.world.comm

        def complete_closure() -> Any:
            loss = closure()
            self._before_update(optimizer)
            if any([veto(optimizer) for veto in self.vetoes]):  # noqa: C419  each may be a collective
                raise _Vetoed
            loss = self.bucketed.agreed_loss(loss) if self.bucketed else loss
            # An optimizer such as LBFGS steers by the loss, so every rank must see the same.
            if isinstance(loss, Tensor) and not is_elementwise(optimizer, self.options.elementwise_optimizers or ()):
                loss = loss.detach().to(self.device, copy=True)
                replicas.average([loss], comm, "loss for the optimizer")
            return loss

        self.sync.follow(self.optimizers)
        with self.bucketed.stepping(optimizer) if self.bucketed else nullcontext(), suppress(_Vetoed):
            return (run or optimizer.step)(partial(_uncompiled, complete_closure))
        return None

    def _before_update(self, optimizer: Optimizer) -> None:
        self.sync.before_update(optimizer)
        self._share_buffers()
        if self.local_sgd and self.bucketed:
            self.local_sgd.before_update(self.bucketed.reducer.names)

    def _share_buffers(self) -> None:
        if self._buffers is not None and self.options.broadcast_buffers:
            self.sync.share_buffers(self._buffers)

    def finish_weights(self) -> None:
        """Wait for weights that are still being gathered."""
        if self.bucketed and self.bucketed.update:
            self.bucketed.update.finish()

    # Evaluation in the middle of training

    def begin_evaluation(self) -> None:
        """Give every rank the same model, until ``end_evaluation``."""
        if self.local_sgd and self.bucketed:
            return self.local_sgd.borrow_average()
        self.finish_weights()
        self._share_buffers()

    def end_evaluation(self) -> None:
        if self.local_sgd and self.bucketed:
            self.local_sgd.restore_own()

    # State. A rank that is left alone gives what it can without the others.

    def _is_alone(self) -> bool:
        if (self._had_group and not dist.is_initialized()) or self.loop.is_failing():
            return True
        groups.attach()  # user code may have made a new default group since
        return False

    def module_state(self) -> dict[str, Any]:
        self.finish_weights()
        if self.local_sgd and self.local_sgd.holds_own_weights and not self._is_alone():
            return self.local_sgd.average_state()
        return self.widened(self.module.state_dict())

    def widened(self, state: dict[str, Any]) -> dict[str, Any]:
        """A state dict of the module's, with any masters in place of their weights on the first rank. Collective."""
        if masters := self.masters:
            is_alone = not dist.is_initialized() or self._is_alone()  # as in the parent of forked ranks
            gathered = {} if is_alone else masters.gather()
            if is_alone or groups.world.rank == 0:
                masters.watch(self.module)
                masters.widen(state, gathered)
        return state

    def optimizer_state(self, optimizer: Optimizer, empty: Any = sharded_state.fresh_tensor) -> dict[str, Any]:
        """The ordinary state dict. Shards are gathered on the first rank, into ``empty(shape, strides, dtype)``."""
        if not sharded_state.is_sharded(optimizer):
            return optimizer.state_dict()
        if self._is_alone():
            return sharded_state.without_state(optimizer)
        return sharded_state.gather_state(optimizer, groups.world.control, empty)

    def state_dict(
        self, optimizer_states: Sequence[Any] | None, precision: Any = None, saved: Iterable[dict[str, Any]] = ()
    ) -> dict[str, Any]:
        """What an exact resume needs beside the module's and the optimizers' states; complete on the first rank.

        ``precision`` is a GradScaler or the like, and ``saved`` are the state dicts that hold moving averages.
        """
        state, local, hook = self._last_order | self.sync.state_dict(), self.local_sgd, self._comm_hook
        if optimizer_states is not None and self.options.has_own_buffers and self._had_group and not self._is_alone():
            state["own_buffers"] = own_buffers.gather(self.module, self.loop)
        if optimizer_states is None or hook is None:
            return state
        if hook.has_error_feedback and not self._is_alone():
            names = self.bucketed.reducer.names if self.bucketed else self._last_names
            state |= hook.state_dict(names, groups.world.control)
        if local and local.has_begun and not self._is_alone():
            state["local_sgd"] = local.state_dict(optimizer_states, precision, saved)
        return state

    def load_state_dict(
        self,
        state: Mapping[str, Any],
        optimizer_states: Sequence[Any],
        weights: Mapping[str, Any],
        precision: Any = None,
    ) -> None:
        """Go on from a run of any mode and world size, whose ``weights`` the module has loaded."""
        # If the precision has changed, the optimizers' state must follow the weights.
        dtypes = {
            n: torch.float32 if self.masters and needs_master(p) else p.dtype for n, p in self.module.named_parameters()
        }
        same_dtypes = all(getattr(weights.get(name), "dtype", dtype) == dtype for name, dtype in dtypes.items())
        update, self._resumes = self.bucketed.master_update if self.bucketed else None, True

        def load_optimizers(states: Sequence[Any] = optimizer_states) -> None:
            for optimizer, saved in zip(self.optimizers, states, strict=False):
                with keeping_dtypes(optimizer) if same_dtypes else nullcontext():
                    self.load_optimizer(optimizer, saved)

        self.finish_weights()
        self.sync.follow(self.optimizers)
        self.sync.load_state_dict(state)
        if masters := self.masters:
            masters.keep_loaded()
        if self.local_sgd and self.bucketed:
            names = self.bucketed.reducer.names
            self.local_sgd.load_state_dict(state.get("local_sgd"), names, precision, load_optimizers)
        else:
            with update.loading(were_float32=same_dtypes) if update else nullcontext():
                load_optimizers()
        if self.options.has_own_buffers and self._buffers is not None:
            own_buffers.restore(self.module, self.loop, state.get("own_buffers", ()))

    def load_optimizer(self, optimizer: Optimizer, state: Mapping[str, Any]) -> None:
        self.sync.load_optimizer(optimizer, state)

    def state_digest(self, optimizer_state: Callable[[Optimizer], Any] | None = None) -> str:
        """A hash of parameters, buffers and optimizer state, whatever the sharding."""
        control = groups.world.control
        control.all_max("state_digest")
        weights, states = self.module_state(), list(map(optimizer_state or self.optimizer_state, self.optimizers))
        digest = tree_digest([weights, list(map(without_empty_entries, states))]) if groups.world.rank == 0 else ""
        return control.broadcast("state_digest", digest, control.ranks[0])

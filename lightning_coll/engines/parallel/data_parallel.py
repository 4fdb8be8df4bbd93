"""Data-parallel training for any loop."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import LBFGS, Optimizer
from typing_extensions import Self

from lightning_coll.comm.groups import groups
from lightning_coll.engines.parallel import norms, replicas, sharded_state
from lightning_coll.engines.parallel.bucketed_sync import BucketedSync
from lightning_coll.engines.parallel.comm_hooks import CommHook, OrderedHook
from lightning_coll.engines.parallel.compression import COMPRESSIONS
from lightning_coll.engines.parallel.graph_splits import GraphSplits
from lightning_coll.engines.parallel.invariance import refuse, require_equal_buffers
from lightning_coll.engines.parallel.leftovers import drop_leftovers
from lightning_coll.engines.parallel.local_sgd import LocalSGD, site_channels
from lightning_coll.engines.parallel.options import LoopTraits, ParallelOptions
from lightning_coll.engines.parallel.parallel_state import ParallelState
from lightning_coll.engines.parallel.shardable import is_elementwise, needs_whole_tensors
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


class DataParallel(ParallelState):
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
        super().__init__(module, optimizers, options, device, loop)
        self.vetoes: list[Callable[[Optimizer], bool]] = []
        """Asked once the gradients are averaged. True, which must be the answer of every rank, skips the step."""
        self.wrapper: DistributedDataParallel | None = None
        self.graph_splits: GraphSplits | None = None
        """To enclose the forward pass of training, wherever buckets of ours leave during backward."""
        self._has_ended = False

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

    def close(self, keep_graphs: bool = False) -> None:
        """Leave a plain module. It starts no collective, and may follow a failure at any point.

        With ``keep_graphs``, a backward pass may still follow an earlier forward pass.
        """
        bucketed, has_ended = self.bucketed, self._has_ended
        self._last_order |= self.sync.state_dict()
        self.sync, self._has_ended = self._outside_training(), False
        self.bucketed = self.wrapper = self.graph_splits = self._buffers = None
        self.vetoes.clear()
        if bucketed:
            self._last_names = bucketed.reducer.names
            bucketed.close(keep_last=has_ended and not self.loop.is_failing(), keep_graphs=keep_graphs)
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

"""The state of data-parallel training: what a checkpoint gets, and how a run goes on from one."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_coll.comm.backend import Communicator
from lightning_coll.comm.control import ControlChannel
from lightning_coll.comm.groups import groups
from lightning_coll.engines.parallel import own_buffers, replicas, sharded_state
from lightning_coll.engines.parallel.bucketed_sync import BucketedSync
from lightning_coll.engines.parallel.comm_hooks import CommHook
from lightning_coll.engines.parallel.digest import tree_digest, without_empty_entries
from lightning_coll.engines.parallel.grad_sync import GradSync
from lightning_coll.engines.parallel.local_sgd import LocalSGD
from lightning_coll.engines.parallel.masters import Masters, masters_of, needs_master
from lightning_coll.engines.parallel.options import LoopTraits, ParallelOptions
from lightning_coll.engines.parallel.state_dtypes import keeping_dtypes


class ParallelState:
    """The part of ``DataParallel`` that also works before and after training.

    A rank that is left alone gives what it can without the others.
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
        self.local_sgd: LocalSGD | None = None
        self.bucketed: BucketedSync | None = None
        self.sync = self._outside_training()
        self._buffers: replicas.SharedBuffers | None = None
        self._comm_hook: CommHook | None = None
        self._had_group = self._resumes = False
        # What the state needs after close
        self._last_order: dict[str, Any] = {}
        self._last_names: Mapping[Tensor, str] = {}

    def _outside_training(self) -> GradSync:
        return GradSync(Communicator(None), ControlChannel([0], None), self.device)

    @property
    def masters(self) -> Masters | None:
        return masters_of(self.module) if self.options.master_weights else None

    def finish_weights(self) -> None:
        """Wait for weights that are still being gathered."""
        if self.bucketed and self.bucketed.update:
            self.bucketed.update.finish()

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

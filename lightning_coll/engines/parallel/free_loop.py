"""Data-parallel training in a loop of the user's own, which brings any models and optimizers at any time."""

import gc
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Variable
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from lightning_coll.comm.groups import groups
from lightning_coll.engines.parallel import replicas
from lightning_coll.engines.parallel.autograd import nodes_of
from lightning_coll.engines.parallel.data_parallel import DataParallel
from lightning_coll.engines.parallel.masters import masters_of
from lightning_coll.engines.parallel.options import LoopTraits, ParallelOptions
from lightning_coll.engines.parallel.placeholder import Placeholder
from lightning_coll.errors import CollError
from lightning_coll.process.eager import never_compiled, skip_frame
from lightning_coll.ranks import get_global_rank


@dataclass
class Progress:
    forwards: int = 0
    steps: int = 0


class Replica(nn.Module):
    """Stands where torch's wrapper would. Calling it communicates nothing, so one rank alone may."""

    def __init__(self, module: nn.Module, loop: "FreeLoop") -> None:
        super().__init__()
        self.module = module
        self._free_loop: FreeLoop | None = loop
        self.require_backward_grad_sync = self._forward_required_sync = True
        self.has_built_graph = False

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        outer, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = outer

    @property
    def may_stay_local(self) -> bool:
        """torch's wrapper decides in forward. Where that and the present disagree, averaging is the safe answer."""
        return not (self.require_backward_grad_sync or self._forward_required_sync)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._begin()
        if self._free_loop and torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None:
            self._free_loop.finish_weights()  # compiled code cannot wait for one that is on its way
        core = self._free_loop.core if self._free_loop else None
        with (core and core.graph_splits) or nullcontext():
            return self._watch(self.module(*args, **kwargs))

    @never_compiled
    def _begin(self) -> None:
        if torch.is_grad_enabled():
            self._forward_required_sync, self.has_built_graph = self.require_backward_grad_sync, True
        if self._free_loop:
            self._free_loop.on_forward()

    @never_compiled
    def _watch(self, output: Any) -> Any:
        for tensor in _tensors_in(output) if torch.is_grad_enabled() else ():
            if tensor.grad_fn is not None:
                tensor.register_hook(self._on_backward)
        return output

    def _on_backward(self, _gradient: Tensor) -> None:
        if self._free_loop:
            self._free_loop.on_backward()
        elif any(param.requires_grad for param in self.parameters()):
            raise CollError(
                f"Rank {get_global_rank()}: backward runs through a copy of a model that was set up, whose gradients "
                "nobody averages. Copy model.module and set that up, or freeze the copy."
            )

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_free_loop": None}


skip_frame(Replica.forward)


def _tensors_in(output: Any, depth: int = 5) -> Iterator[Tensor]:
    """``depth`` limits the search in objects of other classes, such as a ``Distribution``, which may be cyclic."""
    for leaf in tree_leaves(output):
        if isinstance(leaf, Tensor):
            yield leaf
        elif isinstance(leaf, dict):  # of a class that torch does not know
            yield from _tensors_in(list(leaf.values()), depth)
        elif hasattr(type(leaf), "__dataclass_fields__"):
            yield from _tensors_in([getattr(leaf, name, None) for name in leaf.__dataclass_fields__], depth)
        elif isinstance(leaf, list | tuple):
            yield from _tensors_in(list(leaf), depth)
        elif depth and hasattr(leaf, "__dict__") and not isinstance(leaf, nn.Module | type | ModuleType):
            yield from _tensors_in(list(vars(leaf).values()), depth - 1)


class FreeLoop:
    """One core serves all models, so that buckets leave in one order and an optimizer may span models.

    Each ``add`` builds it anew, without the models and optimizers that user code has let go of.
    """

    def __init__(self, options: ParallelOptions, device: torch.device, scaler: Any, progress: Progress) -> None:
        self._options, self._device, self._scaler, self._progress = options, device, scaler, progress
        self.core: DataParallel | None = None
        self._models: list[weakref.ref[Replica]] = []
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self._in_backward = self._in_batch = self._has_trained = False
        if scaler is not None and options.grad_sync == "reduce_scatter":
            scaler._unscale_grads_ = partial(self._unscale_grads, partial(type(scaler)._unscale_grads_, scaler))

    # Models and optimizers

    def add(self, models: Sequence[Replica], optimizers: Sequence[Optimizer]) -> None:
        """Collective."""
        masters = self.core.masters if self.core else None
        self.close()
        if self._has_trained:
            gc.collect()
        known_models, known_optimizers = _alive_everywhere(self._models), _alive_everywhere(self._optimizers)
        models, optimizers = [*known_models, *models], list(dict.fromkeys([*known_optimizers, *optimizers]))
        modules = nn.ModuleList(model.module for model in models)
        modules._ddp_params_and_buffers_to_ignore = [  # type: ignore[assignment]
            f"{number}.{name}"
            for number, module in enumerate(modules)
            for name in getattr(module, "_ddp_params_and_buffers_to_ignore", ())
        ]
        readers = [f"{type(each).__name__}.reads_gradients" for each in modules if getattr(each, "reads_gradients", 0)]
        loop = LoopTraits(
            is_manual=lambda: True, gradient_readers=readers, shards_when_manual=True, shares_outsiders=False
        )
        core = DataParallel(modules, optimizers, self._options, self._device, loop)
        if core.masters:
            for earlier in [*([masters] if masters else []), *map(masters_of, modules)]:
                core.masters.take_over(earlier)
        core.check_module()
        core.setup_module()
        core.setup_optimizers(scales_loss=self._scaler is not None)
        if optimizers:  # until then gradients stay whole, for an optimizer that is never set up
            core.start()
        self.core, self._in_batch, self._has_trained = core, False, False
        self._models, self._optimizers = list(map(weakref.ref, models)), list(map(weakref.ref, optimizers))

    def close(self) -> None:
        """Leave plain modules, with the gradients that they have. Collective."""
        if self.core is not None:
            self.make_gradients_whole()
            self.core.finish_weights()
            self.core.close(keep_graphs=True)
            self.core = None

    def make_gradients_whole(self) -> None:
        if (core := self.core) is not None and core.has_sharded_gradients:
            for param in replicas.trained_parameters(core.module, core.optimizers):
                if isinstance(param.grad, Placeholder):
                    param.grad = param.grad.clone()

    def knows(self, optimizer: object) -> bool:
        return self.core is not None and any(optimizer is known for known in self.core.optimizers)

    def has_only_shards(self, optimizer: Optimizer) -> bool:
        """Whether the shards hold all its gradients. They lack those of a tensor that belongs to no model."""
        if (core := self.core) is None or core.bucketed is None or not core.has_sharded_gradients:
            return False
        shared = core.bucketed.reducer.names
        return all(param in shared or not param.requires_grad for param in replicas.parameters_of(optimizer))

    @never_compiled
    def finish_weights(self) -> None:
        if self.core is not None:
            self.core.finish_weights()

    # Backward

    def on_forward(self) -> None:
        self._progress.forwards += 1
        if self.core and self.core.bucketed and torch.is_grad_enabled() and not (self._in_batch or self._in_backward):
            self._in_batch = True
            self.core.bucketed.begin_batch(opens_window=False)

    def backward(self, loss: Tensor, run: Callable[[], object]) -> None:
        core = self.core
        if core is None or self._in_backward or _trains_only_other_models(loss, core):
            run()
            return
        core.sync.follow(core.optimizers)
        core.sync.accumulating = self._may_stay_local(core)
        self._in_backward = self._has_trained = True
        try:
            core.backward(loss, run)
            if not (core.optimizers or core.sync.accumulating):
                core.begin_evaluation()  # no step will share the buffers
        finally:
            self._in_backward = self._in_batch = core.sync.accumulating = False

    def on_backward(self) -> None:
        """A pass has reached a model's output. If user code has started it, average as it ends."""
        if not self._in_backward:
            Variable._execution_engine.queue_callback(self._after_own_backward)

    def _after_own_backward(self) -> None:
        core, self._in_batch = self.core, False
        if core is None or core.bucketed is None or self._may_stay_local(core):
            return
        reducer = core.bucketed.reducer
        if reducer.has_local or reducer.holds_assigned_gradients():  # autograd.grad leaves none
            self._has_trained = True
            core.sync.follow(core.optimizers)
            core.sync_gradients()

    def _may_stay_local(self, core: DataParallel) -> bool:
        """Only if every model that is trained is under ``no_sync``: a pass may reach any of them."""
        models = [model for reference in self._models if (model := reference()) is not None]
        others = [model for model in models if not model.may_stay_local]
        if len(others) in (0, len(models)):
            return bool(models) and not others
        stepped = {param for optimizer in core.optimizers for param in replicas.parameters_of(optimizer)}
        return not any(
            param.requires_grad and (model.has_built_graph or param in stepped or not stepped)
            for model in others
            for param in model.parameters()
        )

    # The update

    def clip_shards(self, optimizer: Optimizer, limit: float, must_be_finite: bool) -> Tensor:
        """As ``clip_grad_norm_``, while the core ``has_sharded_gradients``."""
        assert self.core is not None and self.core.bucketed is not None
        params = replicas.parameters_of(optimizer)
        norm = self.core.bucketed.norm_of(self.core.bucketed.shards(params))
        if must_be_finite and not norm.isfinite():
            raise RuntimeError(
                f"Rank {get_global_rank()}: the gradients' norm is non-finite, so they cannot be clipped. To scale "
                "them by it all the same, pass error_if_nonfinite=False."
            )
        self.core.bucketed.clip_shards(params, norm, limit)
        return norm.to((params[0].grad_dtype or params[0].dtype).to_real())

    def step(self, optimizer: Optimizer, closure: Callable[[], Any] | None, run: Callable[..., Any]) -> Any:
        """``run(**keywords)`` steps. It gets a closure only if user code gave one, since a GradScaler takes none."""
        assert self.core is not None

        def without_closure(average: Callable[[], Any]) -> Any:
            average()
            return run()

        self._has_trained = True
        if closure is None:
            return self.core.step(optimizer, run=without_closure)
        return self.core.step(optimizer, closure, lambda whole: run(closure=whole))

    def _unscale_grads(self, whole: Callable[..., Any], optimizer: Optimizer, *args: Any) -> Any:
        optimizer = optimizer if self.knows(optimizer) else getattr(optimizer, "optimizer", optimizer)
        if self.core is None or not self.knows(optimizer):
            return whole(optimizer, *args)
        self.core.sync_gradients()
        if not self.has_only_shards(optimizer):
            return whole(optimizer, *args)
        return self.core.unscale_grads(whole, optimizer, *args)


def _trains_only_other_models(loss: Tensor, core: DataParallel) -> bool:
    """Then one rank alone may run the pass. A constant that stands in for a loss still joins the exchange."""
    shared, found = core.bucketed.reducer.names if core.bucketed else {}, False
    for node in nodes_of(loss):
        if type(node).__name__ == "CheckpointFunctionBackward":  # reentrant: it hides the layers inside it
            return False
        if type(node).__name__ == "AccumulateGrad":
            if node.variable in shared:
                return False
            found |= isinstance(node.variable, nn.Parameter)
    return found


def _alive_everywhere(references: Sequence[Any]) -> list[Any]:
    found, control, call = [reference() for reference in references], groups.world.control, "set-up of a model"
    control.all_max(call)
    gone = control.any_of(call, [each is None for each in found]) if found else []
    return [each for each, is_gone in zip(found, gone, strict=True) if not is_gone]

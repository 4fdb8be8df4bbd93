"""Shows the user's optimizer float32 masters in place of its bf16 parameters, for the length of its step."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_coll.engines.parallel.autograd import fed_once
from lightning_coll.engines.parallel.buckets import Buckets
from lightning_coll.engines.parallel.masters import Masters, needs_master
from lightning_coll.engines.parallel.replicas import parameters_of
from lightning_coll.engines.parallel.shardable import is_elementwise, unshardable
from lightning_coll.engines.parallel.sharded_grad_buffer import ShardedGradBuffer
from lightning_coll.engines.parallel.sharded_state import StateGuard
from lightning_coll.engines.parallel.state_dtypes import keeping_dtypes, wrapped_optimizers
from lightning_coll.errors import ConfigError
from lightning_coll.ranks import get_global_rank

# Two Python objects trade all that lies beneath them, as in torch.utils.swap_tensors, which refuses a tensor that a
# graph holds. Assigning another dtype to .data would drop the parameter's accumulator, with its hooks and its stream.
_swap = torch._C._swap_tensor_impl
_LARGE = 2**21
_GRAD: Any = Tensor.grad
_set_grad = _GRAD.__set__

_running: "WeakSet[MasterUpdate]" = WeakSet()


class StandIns:
    """Parameters that are other tensors for now. They keep their identity, by which optimizers know them."""

    def __init__(self) -> None:
        self._pairs: list[tuple[Tensor, Tensor]] = []

    def put(self, param: Tensor, values: Tensor) -> None:
        stand_in = values.detach().requires_grad_(param.requires_grad)
        _swap(param, stand_in)
        self._pairs.append((param, stand_in))

    def remove(self) -> list[tuple[Tensor, Tensor]]:
        """Returns each parameter, and what stood in for it."""
        pairs, self._pairs = self._pairs, []
        for pair in pairs:
            _swap(*pair)
        return pairs


class MasterUpdate:
    """Keeps gradients and optimizer state in float32, and runs the steps that ``ShardedUpdate`` does not."""

    def __init__(self, masters: Masters, is_sharded: Callable[[Optimizer], bool]) -> None:
        self._masters, self._is_sharded = masters, is_sharded
        self._widened: set[Tensor] = set()
        self._large: list[Tensor] = []
        self._attached: set[Optimizer] = set()
        self._step_hooks: dict[Optimizer, tuple[Any, Any]] = {}
        self._hooks = ExitStack()
        self._stand_ins = StandIns()
        self._widens_state = True
        self._depth = 0
        _running.add(self)
        nn.Parameter.grad = property(_GRAD.__get__, _assign_grad, _GRAD.__delete__)  # type: ignore[assignment]

    # Parameters and optimizers

    def widen_gradients(self, params: Iterable[Tensor]) -> None:
        """Autograd then adds in float32, and the buckets take that dtype."""
        for param in params:
            if needs_master(param) and param.is_leaf and param not in self._widened:
                self._widened.add(param)
                _set_grad_dtype(param, torch.float32)
                self._large += [param] * (param.numel() >= _LARGE)

    @contextmanager
    def without_casts(self, loss: Tensor, grads: ShardedGradBuffer, buckets: Buckets) -> Iterator[None]:
        """Encloses a pass whose gradients are sent. Packing widens them, so a large one need not exist twice before.

        One that comes in several parts, as a tied weight's does, or that a hook sees, is still cast.
        """
        params = [param for param in self._large if param in buckets.places and not _has_user_hooks(param)]
        params = fed_once(params, loss) if params else []
        for param in params:
            param.grad_dtype = None
        try:
            yield
        finally:
            for param in params:  # what has not left must go on adding in float32
                _set_grad_dtype(param, torch.float32)
                grads.widen_unsent(*buckets.places[param])

    def attach(self, optimizer: Optimizer, names: Mapping[Tensor, str]) -> None:
        """Call again whenever its parameters have changed."""
        params = {param: names.get(param, "a parameter") for param in parameters_of(optimizer) if needs_master(param)}
        # A wrapper may skip Optimizer.__init__
        family = [o for o in (optimizer, *wrapped_optimizers(optimizer)) if "_optimizer_step_pre_hooks" in vars(o)]
        if reason := unshardable(params, params) if family else "it takes no step hooks":
            raise ConfigError(
                f"Rank {get_global_rank()}: {type(optimizer).__name__} cannot update master weights: {reason}. "
                "Remove master_weights=True, and use precision='bf16-mixed'."
            )
        self.widen_gradients(params)
        for each in [each for each in family if each not in self._attached]:
            self._attached.add(each)
            self._widen_state(each)
            self._hooks.enter_context(keeping_dtypes(each))
            self._hooks.enter_context(each.register_load_state_dict_post_hook(self._widen_state))
            if not self._is_sharded(optimizer):
                before = self._hooks.enter_context(each.register_step_pre_hook(self._before_step))
                after = self._hooks.enter_context(each.register_step_post_hook(self._after_step))
                self._step_hooks[each] = before, after

    def _widen_state(self, optimizer: Optimizer) -> None:
        """State may have been made for the bf16 parameters, by Adagrad's constructor or by a run without masters."""
        state: Any = optimizer.state
        for param, entry in (state.held if isinstance(state, StateGuard) else state).items():
            if self._widens_state and isinstance(entry, dict) and isinstance(param, Tensor) and needs_master(param):
                entry.update({name: _as_float32(value) for name, value in entry.items() if name != "step"})

    @contextmanager
    def loading(self, were_float32: bool) -> Iterator[None]:
        """State that was made for float32 weights stays as it is, also where the optimizer has chosen another dtype."""
        self._widens_state = not were_float32
        try:
            yield
        finally:
            self._widens_state = True

    def close(self, renewable: Container[Tensor]) -> None:
        """No graph that is still to be used, and no C++ code, may hold the ``renewable`` parameters."""
        self.restore()
        self._hooks.close()
        self._attached.clear()
        self._large.clear()
        self._step_hooks.clear()
        _running.discard(self)
        if not _running and "grad" in vars(nn.Parameter):
            del nn.Parameter.grad
        while self._widened:
            param = self._widened.pop()
            _set_grad_dtype(param, param.dtype)
            if param in renewable:
                _unset_grad_dtype(param)

    # A step on whole masters

    def stay_innermost(self) -> None:
        for before, after in self._step_hooks.values():
            before.hooks_dict_ref().move_to_end(before.id)
            after.hooks_dict_ref().move_to_end(after.id, last=False)

    def restore(self) -> None:
        """Also after a step that raised."""
        self._stand_ins.remove()
        self._depth = 0

    @torch.compiler.disable
    def _before_step(self, optimizer: Optimizer, args: tuple, kwargs: dict) -> tuple[tuple, dict] | None:
        if self._is_sharded(optimizer):
            return None
        self._depth += 1
        if self._depth > 1:  # a call of super().step(), or of a wrapped optimizer's
            return None
        closure = kwargs.get("closure") or next(iter(args[1:]), None)
        if not callable(closure):
            return self._enter(optimizer)
        if is_elementwise(optimizer):  # it does nothing before it calls the closure, once
            with torch.enable_grad():
                loss = closure()
            self._enter(optimizer)
            return args[:1], {**kwargs, "closure": lambda: loss}

        @torch.compiler.disable
        def on_weights() -> Any:
            self._leave()
            loss = closure()
            self._enter(optimizer)
            return loss

        self._enter(optimizer)
        if "closure" in kwargs:
            return args, {**kwargs, "closure": on_weights}
        return (optimizer, on_weights, *args[2:]), kwargs

    @torch.compiler.disable
    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self._depth and not self._is_sharded(optimizer):
            self._depth -= 1
            if not self._depth:
                self._leave()

    @torch.no_grad()
    def _enter(self, optimizer: Optimizer) -> None:
        members = dict.fromkeys(parameters_of(optimizer))
        params = [p for p in members if needs_master(p) and (p.requires_grad or p.grad is not None)]
        for param, master in zip(params, self._masters.whole(params), strict=True):
            gradient = param.grad
            self._stand_ins.put(param, master)
            param.grad = None if gradient is None else gradient.float()  # Module.to may have narrowed it

    @torch.no_grad()
    def _leave(self) -> None:
        pairs, held = self._stand_ins.remove(), self._masters.held
        for param, stand_in in pairs:
            if stand_in.data_ptr() != held[param].data_ptr():  # by param.data = ...
                held[param].copy_(stand_in)
            param.grad = stand_in.grad
        if pairs:
            torch._foreach_copy_([param for param, _ in pairs], [held[param] for param, _ in pairs])


def _as_float32(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_as_float32, value))
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value


def _has_user_hooks(param: Tensor) -> bool:
    return bool(param._backward_hooks) or len(param._post_accumulate_grad_hooks or ()) > 1  # one is the reducer's


def _assign_grad(param: Tensor, gradient: Any) -> None:
    """Code that was written for bf16 gradients assigns such, and torch takes only ``grad_dtype``."""
    try:
        _set_grad(param, gradient)
    except RuntimeError:
        if not (needs_master(param) and needs_master(gradient) and param.grad_dtype == torch.float32):
            raise
        _set_grad(param, gradient.float())


def _set_grad_dtype(param: Tensor, dtype: torch.dtype) -> None:
    gradient, param.grad = param.grad, None
    param.grad_dtype = dtype
    param.grad = None if gradient is None else gradient.to(dtype)


@torch.inference_mode(False)
def _unset_grad_dtype(param: Tensor) -> None:
    """Once it is set, it no longer follows ``Module.to``, and only a new tensor has it unset."""
    gradient = param.grad
    _swap(param, param.detach().requires_grad_(param.requires_grad))
    param.grad = gradient
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(param, name)) is not None:
            setattr(param, name, hooks)  # which registers them with the new tensor

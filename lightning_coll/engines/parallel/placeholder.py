"""What ``param.grad`` holds while the gradient lies in shards: a tensor with no memory, which notices every use."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from typing_extensions import Self

_PROPERTIES = "dtype device shape ndim layout requires_grad grad_fn is_leaf is_sparse is_cuda is_cpu is_meta"
_METHODS = "size dim numel stride element_size is_floating_point is_complex requires_grad_ detach_ __len__ __hash__"
_NEEDS_NO_VALUES = {getattr(Tensor, name).__get__ for name in _PROPERTIES.split()}
_NEEDS_NO_VALUES |= {getattr(Tensor, name) for name in _METHODS.split()}
_NEEDS_NO_VALUES.add(torch._has_compatible_shallow_copy_type)
CONVERSIONS = {getattr(Tensor, name) for name in ("to", "cpu", "cuda", "float", "double", "half", "bfloat16")}
_ZEROING = Tensor.zero_, torch.zero_, torch._foreach_zero_


class Placeholder(Tensor):
    """``fetch(self)`` must ``fill`` it. Zeroing needs no values, so that ``zero_grad`` gathers nothing."""

    fetch: Callable[[Any], None]
    whole: Tensor | None = None
    zeroed = False
    is_touched = False
    """Whether it is filled or zeroed."""

    @staticmethod
    def __new__(cls, like: Tensor, fetch: Callable[[Any], None]) -> Self:
        dtype = (like.grad_dtype or torch.promote_types(like.dtype, torch.float32)) if like.is_leaf else like.dtype
        self = Tensor._make_wrapper_subclass(cls, like.shape, dtype=dtype, device=like.device)
        torch._C._set_throw_on_mutable_data_ptr(self)  # for a C++ extension, which would follow a null pointer
        self.fetch = fetch
        return self

    def fill(self, whole: Tensor) -> Tensor:
        self.whole, self.is_touched = whole, True
        return whole

    def note_zeroing(self) -> None:
        self.zeroed = self.is_touched = True

    def _fetched(self) -> Tensor:
        if self.whole is None:
            self.fetch(self)
        assert self.whole is not None
        return self.whole

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The compiler inspects the gradient of each parameter that it meets.
        if func in _NEEDS_NO_VALUES or torch.compiler.is_compiling():
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        if _changes_nothing(func, args, kwargs):
            return args[0]
        if func not in _ZEROING:
            return _call_with_values(func, args, kwargs)
        for tensor in tree_leaves(args):
            if isinstance(tensor, Placeholder) and tensor.whole is None:
                tensor.note_zeroing()
            else:
                _call_with_values(Tensor.zero_, [tensor], None)
        return args[0]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _call_with_values(func, args, kwargs)


def _changes_nothing(func: Any, args: Any, kwargs: Any) -> bool:
    """Whether this is a step of ``Module.to`` on a module that is there already, which one rank alone may call."""
    if func == Tensor.data.__set__:  # type: ignore[attr-defined]
        return args[0] is args[1]
    if func not in CONVERSIONS or not isinstance(args[0], Placeholder) or args[0].whole is not None:
        return False
    probe = torch.empty(0, dtype=args[0].dtype, device=args[0].device)
    return "memory_format" not in (kwargs or {}) and func(probe, *args[1:], **(kwargs or {})) is probe


@torch.compiler.disable
def _call_with_values(func: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map_only(Placeholder, Placeholder._fetched, (args, kwargs or {}))
    return func(*args, **kwargs)

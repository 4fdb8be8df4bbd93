"""Makes any use of a parameter wait for its new values.

While its values are on the way, the parameter has a class that intercepts every torch call. That catches weights that
are read without calling their module, such as ``MultiheadAttention.out_proj``, or by a callback. A forward hook catches
C++ extensions, which take a parameter without any torch call.
"""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils._pytree import tree_leaves

_waits: dict[int, Callable[[], None]] = {}
_hooks: list[Any] = []
_METADATA = {getattr(Tensor, name).__get__ for name in ("dtype", "device", "shape", "ndim", "requires_grad", "grad")}


class _Arriving(Parameter):
    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _METADATA:
            _wait_for(tree_leaves((args, kwargs)))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    def __deepcopy__(self, memo: dict) -> Parameter:
        _waits[id(self)]()
        return copy.deepcopy(self, memo)


def can_guard(params: Sequence[Tensor]) -> bool:
    return all(type(param) is Parameter for param in params)


def guard(params: Sequence[Tensor], wait: Callable[[], None]) -> None:
    """Call ``wait``, which must ``release`` them, before any of ``params`` is used."""
    if not _hooks:
        _hooks.append(register_module_forward_pre_hook(lambda module, _: _wait_for(module._parameters.values())))
    for param in params:
        _waits[id(param)] = wait
        param.__class__ = _Arriving


def release(params: Sequence[Tensor]) -> None:
    for param in params:
        if _waits.pop(id(param), None):
            param.__class__ = Parameter
    if _hooks and not _waits:
        _hooks.pop().remove()


@torch.compiler.disable
def _wait_for(candidates: Iterable[object]) -> None:
    for candidate in candidates:
        if id(candidate) in _waits:
            _waits[id(candidate)]()

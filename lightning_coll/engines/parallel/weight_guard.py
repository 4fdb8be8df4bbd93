"""Makes any use of a parameter wait for its new values.

While its values are on the way, the parameter has a class that intercepts every torch call. That catches weights that
are read without calling their module, such as ``MultiheadAttention.out_proj``, or by a callback. C++ extensions take a
parameter without any torch call, so calling its module waits too, and so does looking it up in its module.
"""

import copy
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils._pytree import tree_leaves

_waits: dict[int, Callable[[], None]] = {}
_undo = ExitStack()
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


def guard(params: Sequence[Tensor], wait: Callable[[], None]) -> None:
    """Call ``wait``, which must ``release`` them, before any of ``params``, all plain Parameters, is used."""
    if not _waits:
        _watch_modules()
    for param in params:
        _waits[id(param)] = wait
        param.__class__ = _Arriving


def release(params: Sequence[Tensor]) -> None:
    for param in params:
        if _waits.pop(id(param), None):
            param.__class__ = Parameter
    if not _waits:
        _undo.close()


def is_waiting(param: Tensor) -> bool:
    return id(param) in _waits


def _watch_modules() -> None:
    look_up = Module.__getattr__

    def look_up_and_wait(module: Module, name: str) -> Any:
        found = look_up(module, name)
        if type(found) is _Arriving:
            _wait_for([found])
        return found

    def undo() -> None:
        if Module.__getattr__ is look_up_and_wait:  # else torch.fx, say, has put its own on top
            Module.__getattr__ = look_up  # type: ignore[method-assign]

    _undo.enter_context(register_module_forward_pre_hook(lambda module, _: _wait_for(module._parameters.values())))
    _undo.callback(undo)
    Module.__getattr__ = look_up_and_wait  # type: ignore[method-assign]


@torch.compiler.disable
def _wait_for(candidates: Iterable[object]) -> None:
    for candidate in candidates:
        if id(candidate) in _waits:
            _waits[id(candidate)]()

"""Which optimizers may be sharded, and which parameters may be moved, cut, or left waiting for their values."""

import gc
import sys
from collections.abc import Collection, Iterable, Mapping
from itertools import pairwise

import torch
from torch import Tensor, nn, optim
from torch.cuda import is_initialized

from lightning_coll.process.versions import SCRIPT_MODULE

# Exact types: a subclass may well look at whole tensors.
_ELEMENTWISE = (
    optim.ASGD,
    optim.Adadelta,
    optim.Adagrad,
    optim.Adam,
    optim.AdamW,
    optim.Adamax,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.Rprop,
    optim.SGD,
)
_WHOLE_TENSOR = (optim.Adafactor, optim.Muon)


def is_elementwise(optimizer: optim.Optimizer, declared: Collection[str] = ()) -> bool:
    return type(optimizer) in _ELEMENTWISE or _is_among(type(optimizer), declared)


def needs_whole_tensors(optimizer: optim.Optimizer, declared: Collection[str] = ()) -> bool:
    """Whether it updates each tensor from that tensor's own gradient and state alone."""
    return type(optimizer) in _WHOLE_TENSOR or _is_among(type(optimizer), declared)


def shares_an_eps(optimizer: optim.Optimizer) -> bool:
    """Adafactor takes the default ``eps`` of a whole group from the dtype of the first tensor that it finds there."""
    groups = optimizer.param_groups if isinstance(optimizer, optim.Adafactor) else []
    trained = [[p for p in group["params"] if p.requires_grad] for group in groups if group["eps"][0] is None]
    return any(len({p.grad_dtype or p.dtype for p in params}) > 1 for params in trained)


def _is_among(kind: type, declared: Collection[str]) -> bool:
    """A class name is bare, or follows its package or module."""
    for name in declared:
        module, _, bare = name.rpartition(".")
        in_module = not module or f"{kind.__module__}.".startswith(f"{module}.")
        if name == f"{kind.__module__}.{kind.__qualname__}" or (bare == kind.__name__ and in_module):
            return True
    return False


def immovable(module: nn.Module) -> set[Tensor]:
    """Those whose memory cuDNN points at."""
    return {param for layer in module.modules() if isinstance(layer, nn.RNNBase) for param in layer.parameters()}


def holders(tensor: Tensor) -> int:
    """How many tensors share ``tensor``'s memory, itself included. An entry of a kept ``state_dict()`` is one."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) - 1  # the object just made counts too


def unshardable(params: Iterable[Tensor], names: Mapping[Tensor, str]) -> str:
    """Why updating slices of ``params`` would not be the same as updating them whole; empty if it would."""
    params = dict.fromkeys(params)
    known = [param for param in params if param in names]
    if len(known) < len(params) and any(p.requires_grad and p.numel() and p not in names for p in params):
        return "it trains a tensor that no model has, or that _ddp_params_and_buffers_to_ignore keeps to its rank"
    for param in known:
        if not is_plain(param):
            return f"{names[param]!r} is not a plain dense tensor"
    for first, second in pairwise(sorted(known, key=Tensor.data_ptr)):
        if first.data_ptr() + first.nbytes > second.data_ptr() and first.device == second.device:
            return f"{names[first]!r} and {names[second]!r} are two parameters over the same memory"
    return ""


def is_compiled(module: nn.Module) -> bool:
    return any(
        isinstance(layer, SCRIPT_MODULE)
        or getattr(layer, "_compiled_call_impl", None) is not None
        or hasattr(layer.forward, "_torchdynamo_orig_callable")
        or hasattr(layer, "_orig_mod")
        for layer in module.modules()
    )


def is_plain(param: Tensor) -> bool:
    return type(param.data) is Tensor and param.layout == torch.strided


class GraphWatch:
    """Notices captured CUDA graphs, whose replays use the weights at fixed addresses and wait for nothing."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._references = 0
        self._found = False

    def any_captured(self) -> bool:
        """Whether this process has held a graph at any call. Nothing tells which weights a graph reads."""
        # Each instance refers to its class, so the slow search is needed only when that count has moved.
        references = sys.getrefcount(torch.cuda.CUDAGraph)
        if not self._found and references != self._references and is_initialized():
            self._references = references
            self._found = self._has_graphed_layer() or _is_any_alive()
        return self._found

    def _has_graphed_layer(self) -> bool:
        """``make_graphed_callables`` shows here also after ``gc.freeze()``, which hides objects from the search."""
        forwards = (vars(layer).get("forward") for layer in self._module.modules())
        return any("make_graphed" in getattr(forward, "__qualname__", "") for forward in forwards)


def _is_any_alive() -> bool:
    kinds = [torch.cuda.CUDAGraph, *torch.cuda.CUDAGraph.__subclasses__()]
    return any(type(holder) in kinds for holder in gc.get_referrers(*kinds))

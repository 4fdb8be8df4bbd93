"""Which parameters may be moved into a flat tensor, cut, or left waiting for their values."""

from collections.abc import Iterable, Mapping
from itertools import pairwise

import torch
from torch import Tensor, nn


def immovable(module: nn.Module) -> set[Tensor]:
    """Those whose memory something else points at: cuDNN, or a view that user code holds."""
    recurrent = {p for layer in module.modules() if isinstance(layer, nn.RNNBase) for p in layer.parameters()}
    return recurrent | {param for param in module.parameters() if _is_plain(param) and _users(param) > 1}


def unshardable(params: Iterable[Tensor], names: Mapping[Tensor, str]) -> str:
    """Why updating slices of ``params`` would not be the same as updating them whole; empty if it would."""
    known = [param for param in dict.fromkeys(params) if param in names]
    for param in known:
        if not _is_plain(param):
            return f"{names[param]!r} is not a plain dense tensor"
    for first, second in pairwise(sorted(known, key=Tensor.data_ptr)):
        if first.device == second.device and first.data_ptr() + first.nbytes > second.data_ptr():
            return f"{names[first]!r} and {names[second]!r} are two parameters over the same memory"
    return ""


def is_compiled(module: nn.Module) -> bool:
    return any(
        isinstance(layer, torch.jit.ScriptModule)
        or getattr(layer, "_compiled_call_impl", None) is not None
        or hasattr(layer.forward, "_torchdynamo_orig_callable")
        or hasattr(layer, "_orig_mod")
        for layer in module.modules()
    )


def _is_plain(param: Tensor) -> bool:
    return type(param.data) is Tensor and param.layout == torch.strided


def _users(param: Tensor) -> int:
    storage = param.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) - 1  # the object just made is one

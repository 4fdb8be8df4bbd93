"""Which parameters may be moved into a flat tensor, cut, or left waiting for their values."""

from collections.abc import Iterable, Mapping
from itertools import pairwise

import torch
from torch import Tensor, nn


def immovable(module: nn.Module) -> set[Tensor]:
    """Those whose memory cuDNN points at."""
    return {param for layer in module.modules() if isinstance(layer, nn.RNNBase) for param in layer.parameters()}


def has_views(param: Tensor) -> bool:
    """Whether another tensor, such as an entry of a kept ``state_dict()``, shares ``param``'s memory."""
    storage = param.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2  # the parameter is one, and the object just made another


def unshardable(params: Iterable[Tensor], names: Mapping[Tensor, str]) -> str:
    """Why updating slices of ``params`` would not be the same as updating them whole; empty if it would."""
    params = dict.fromkeys(params)
    if any(param.requires_grad and param.numel() and param not in names for param in params):
        return "it trains a parameter that _ddp_params_and_buffers_to_ignore keeps out of the exchange"
    known = [param for param in params if param in names]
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

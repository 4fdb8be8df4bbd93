"""Large tensors whose memory is reserved and never touched, so that a model of any size takes a step in a moment.

They are ordinary CPU tensors, with real addresses and views. An operation on one is skipped: its results get the right
shapes, and zeros if they are small. Operations on small tensors alone, which steer the program, really run.
"""

import weakref
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

_LARGE_BYTES = 2**15
_LARGE_MESSAGE_BYTES = 2**20  # integers and bytes of less may be a message that has to be read

_hollow: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
_lenders: weakref.WeakKeyDictionary[UntypedStorage, UntypedStorage | None] = weakref.WeakKeyDictionary()
_results: dict[Any, Any] = {}


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [tensor for item in value for tensor in tensors_in(item)] if isinstance(value, list | tuple) else []


def memory_of(tensor: Tensor) -> UntypedStorage:
    """The storage that owns the tensor's memory. A slice that has been through DLPack only borrows it."""
    storage = tensor.untyped_storage()
    if storage.resizable() or storage in _hollow:
        return storage
    if storage not in _lenders:
        address = storage.data_ptr()
        _lenders[storage] = next((s for s in _hollow if 0 <= address - s.data_ptr() < s.nbytes()), None)
    lender = _lenders[storage]
    return storage if lender is None else lender


def is_hollow(tensor: Tensor) -> bool:
    return memory_of(tensor) in _hollow


def by_name(op: OpOverload, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs


def written_by(op: OpOverload, args: tuple, kwargs: dict[str, Any]) -> list[Any]:
    given = by_name(op, args, kwargs)
    return [given.get(a.name) for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]


def run(op: OpOverload, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Run or skip ``op``, which is not a view and whose shapes do not depend on values."""
    skip = any(map(is_hollow, tensors_in([args, list(kwargs.values())])))
    if op._schema.is_mutable:
        if not skip:
            return op(*args, **kwargs)
        returned = written_by(op, args, kwargs)[: len(op._schema.returns)]
        return tuple(returned) if len(returned) > 1 else next(iter(returned), None)
    is_allocation = "empty" in op.__name__
    if not (skip or is_allocation or "zeros" in op.__name__):
        return op(*args, **kwargs)
    key = op, _outline(args), _outline(list(kwargs.items()))
    if key not in _results:
        meta_args, meta_kwargs = tree_map_only(Tensor, _on_meta, (args, kwargs))
        if any(argument.name == "device" for argument in op._schema.arguments):
            meta_kwargs["device"] = torch.device("meta")
        _results[key] = op(*meta_args, **meta_kwargs)
    return tree_map_only(Tensor, lambda meta: _allocate(meta, skip), _results[key])


def _allocate(meta: Tensor, from_hollow: bool) -> Tensor:
    tensor = torch.empty_strided(meta.shape, meta.stride(), dtype=meta.dtype, device="cpu")
    if tensor.nbytes < (_LARGE_BYTES if from_hollow or tensor.is_floating_point() else _LARGE_MESSAGE_BYTES):
        return tensor.zero_()
    _hollow.add(tensor.untyped_storage())
    return tensor


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _outline(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_outline, value)) if isinstance(value, list | tuple) else (type(value), value)

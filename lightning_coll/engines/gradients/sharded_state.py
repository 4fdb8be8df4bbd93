"""Turns an optimizer's whole state into this rank's share, and back.

A rank holds the state of the parameters it owns. Where it owns part of one, per-element state is a 1-D piece in the
parameter's memory order. Only a parameter of more than 64 elements is ever cut, so a tensor of its shape cannot be
mistaken for a scalar such as ``step``.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from lightning_coll.comm.calls import waiting
from lightning_coll.comm.control import ControlChannel
from lightning_coll.engines.gradients.buckets import Bucket, Buckets

_CALL = "gather of optimizer state"

# It outlives the run: a checkpoint may be saved after fit, and a later fit may be handed the same optimizer.
_cut_along: WeakKeyDictionary[Optimizer, Buckets] = WeakKeyDictionary()


def cut_along(optimizer: Optimizer) -> Buckets | None:
    """The buckets along which ``optimizer``'s state is sharded, if it is."""
    return _cut_along.get(optimizer)


def shard_state(optimizer: Optimizer, buckets: Buckets) -> None:
    """Drop what other ranks own of any state that is still whole, such as Adagrad's first sums."""
    _cut_along[optimizer] = buckets
    for param in [param for param in optimizer.state if param in buckets.places]:
        if share := _share(optimizer.state.pop(param), *buckets.places[param]):
            optimizer.state[param] = share


def load_state(optimizer: Optimizer, whole: Mapping[str, Any], buckets: Buckets | None) -> None:
    """Load an ordinary state dict, cut along ``buckets`` first so that the rest never reaches the device."""
    _cut_along.pop(optimizer, None)
    state = dict(whole["state"])
    if buckets is not None:
        _cut_along[optimizer] = buckets
        # If the groups do not match, load_state_dict says so.
        for key, param in _by_key(optimizer, whole).items():
            entry = state.pop(key) if key in state and param in buckets.places else None
            if entry and (share := _share(entry, *buckets.places[param])):
                state[key] = share
    optimizer.load_state_dict({**whole, "state": state})


def _fresh(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


def make_whole(optimizer: Optimizer, control: ControlChannel) -> None:
    """Give every rank all of the state again. Collective."""
    load_state(optimizer, control.broadcast(_CALL, gather_state(optimizer, control), control.ranks[0]), None)


def gather_state(
    optimizer: Optimizer, control: ControlChannel, empty: Callable[..., Tensor] = _fresh
) -> dict[str, Any]:
    """The ordinary state dict, in host memory of the first rank; the others get no ``state``. Collective.

    ``empty(shape, strides, dtype)`` provides that memory.
    """
    buckets = _cut_along[optimizer]
    shard_state(optimizer, buckets)  # a parameter may have got its bucket since the last step
    local = optimizer.state_dict()
    params = _by_key(optimizer, local)
    placed = {key: buckets.places[params[key]] for key in local["state"] if params[key] in buckets.places}
    outlines = control.gather(
        _CALL, {key: {name: _outline(value) for name, value in local["state"][key].items()} for key in placed}
    )
    if buckets.rank != 0:
        for key, (bucket, i) in sorted(placed.items()):
            with waiting(_CALL, control.ranks):
                for value in filter(_is_elementwise, local["state"][key].values()):
                    dist.send(_bytes(_in_memory_order(value, bucket, i).cpu()), control.ranks[0], control.process_group)
        return {**local, "state": {}}

    state = {key: _on_host(entry) for key, entry in local["state"].items() if key not in placed}
    for rank, outline in enumerate(outlines):
        for key, entry in sorted(outline.items()):
            bucket, i = buckets.places[params[key]]
            whole = state.setdefault(key, {})
            for name, (is_elementwise, value) in entry.items():
                if not is_elementwise:
                    whole.setdefault(name, _from_outline(value))
                    continue
                if name not in whole:
                    whole[name] = empty(bucket.shapes[i], bucket.strides[i], value)
                owned = bucket.layout.owned(i, rank)
                target = _in_memory_order(whole[name], bucket, i)[owned.start : owned.stop]
                if rank == 0:
                    target.copy_(_in_memory_order(local["state"][key][name], bucket, i))
                else:
                    with waiting(_CALL, control.ranks):
                        dist.recv(_bytes(target), control.ranks[rank], control.process_group)
    return {**local, "state": dict(sorted(state.items()))}


def _by_key(optimizer: Optimizer, state_dict: Mapping[str, Any]) -> dict[int, Tensor]:
    groups = zip(state_dict["param_groups"], optimizer.param_groups, strict=False)
    return {key: param for saved, live in groups for key, param in zip(saved["params"], live["params"], strict=False)}


def _share(entry: Mapping[str, Any], bucket: Bucket, i: int) -> dict[str, Any]:
    owned = bucket.owned[i]
    if not owned:
        return {}
    share = dict(entry)
    for name, value in entry.items():
        if _is_elementwise(value) and value.shape == bucket.shapes[i]:
            flat = _in_memory_order(value, bucket, i)
            share[name] = flat[owned.start : owned.stop].clone() if bucket.is_cut(i) else bucket.shaped(i, flat)
    return share


def _in_memory_order(value: Tensor, bucket: Bucket, i: int) -> Tensor:
    if value.shape != bucket.shapes[i]:
        return value
    if value.stride() != bucket.strides[i]:
        value = bucket.shaped(i, value.new_empty(value.numel())).copy_(value)
    return value.as_strided((value.numel(),), (1,))


def _is_elementwise(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0


def _outline(value: Any) -> tuple[bool, Any]:
    """What the first rank must know before the data comes: a dtype, or a small value itself."""
    if _is_elementwise(value):
        return True, value.dtype
    # A number pickles a hundred times faster than a tensor.
    return False, (value.item(), value.dtype) if isinstance(value, Tensor) else (value, None)


def _from_outline(scalar: tuple[Any, torch.dtype | None]) -> Any:
    value, dtype = scalar
    return value if dtype is None else torch.tensor(value, dtype=dtype, device="cpu")


def _on_host(entry: Mapping[str, Any]) -> dict[str, Any]:
    return {name: v.to("cpu", copy=True) if isinstance(v, Tensor) else v for name, v in entry.items()}


def _bytes(flat: Tensor) -> Tensor:
    return flat.view(torch.uint8)

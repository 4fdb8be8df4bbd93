"""Joins the ranks' shares of an optimizer's state, in messages that follow the buckets and not the tensors.

The rank that owns a parameter's first element says what its entry holds. The few distinct outlines of entries go over
the control channel. The data channel carries one table of all scalars, then each bucket once for each per-element name.

That is an all-gather, though a save needs the result on one rank only. It takes the ring that every step uses, whereas
NCCL's gather would open a connection to that rank from each of the others, and keep device memory for each.
"""

import pickle
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_coll.comm.backend import Communicator
from lightning_coll.comm.control import ControlChannel
from lightning_coll.comm.groups import groups
from lightning_coll.engines.checkpoints.host_memory import tensor_over
from lightning_coll.engines.checkpoints.sharing import buffer_device, choose_channel
from lightning_coll.engines.parallel.buckets import Bucket

CALL = "gather of optimizer state"
_MESSAGE_BYTES = 2**28
"""The device memory that a gather takes. A larger bucket, which one large tensor makes, goes in several messages."""
_ELEMENTS, _SCALAR, _OBJECT = range(3)

Entries = Mapping[int, Mapping[str, Any]]
Places = Mapping[int, tuple[Bucket, int]]
Empty = Callable[[int, torch.dtype], Tensor]


class Field(NamedTuple):
    """One name in a parameter's entry."""

    name: str
    kind: int
    content: Any
    """A tensor's dtype, or the pickle of an object."""
    on_host: bool
    """An optimizer keeps some scalars, such as a step count, on the host."""


Outline = tuple[Field, ...]


@torch.inference_mode(False)
@torch.no_grad()
def gather(
    own: Entries, places: Places, control: ControlChannel, empty: Empty | None
) -> tuple[dict[int, dict[str, Any]], dict[int, Outline]]:
    """The whole entries in host memory from ``empty(count, dtype)``, or none without it; and their outlines."""
    told = {key: _outline(entry, *places[key]) for key, entry in own.items() if _owns_start(*places[key])}
    ranks = control.gather(CALL, list(dict.fromkeys(told.values())))
    distinct = list(dict.fromkeys(outline for rank in ranks for outline in rank))
    if not distinct:
        return {}, {}
    largest = max(bucket.layout.size * bucket.dtype.itemsize for bucket in {bucket for bucket, _ in places.values()})
    comm, scratch = choose_channel(groups.world, CALL, min(largest, _MESSAGE_BYTES))
    outlines, scalars = _share_table(own, told, list(places), distinct, comm)
    whole = {key: _without_elements(outline, scalars, key) for key, outline in outlines.items()} if empty else {}

    members: dict[tuple[Bucket, str, torch.dtype], list[int]] = defaultdict(list)
    for key, outline in outlines.items():
        for name, kind, dtype, _ in outline:
            if kind == _ELEMENTS:
                members[places[key][0], name, dtype].append(key)
    for (bucket, name, dtype), keys in members.items():
        pieces = {places[key][1]: own[key][name] for key in keys if name in own.get(key, ())}
        flat = empty(bucket.layout.size, dtype) if empty else None
        _gather_bucket(bucket, pieces, flat, scratch, dtype, comm)
        if flat is not None:
            storage, width, layout = flat.untyped_storage(), dtype.itemsize, bucket.layout
            for key in keys:
                i = places[key][1]
                part = storage[layout.offsets[i] * width : (layout.offsets[i] + layout.sizes[i]) * width]
                whole[key][name] = tensor_over(part, dtype, bucket.shapes[i], bucket.strides[i])
    return whole, outlines


def _owns_start(bucket: Bucket, i: int) -> bool:
    return 0 in bucket.owned[i]


def _outline(entry: Mapping[str, Any], bucket: Bucket, i: int) -> Outline:
    shape = (len(bucket.owned[i]),) if bucket.is_cut(i) else bucket.shapes[i]
    fields = []
    for name, value in entry.items():
        if isinstance(value, Tensor) and (not value.dim() or value.shape == shape):
            fields.append(Field(name, _ELEMENTS if value.dim() else _SCALAR, value.dtype, value.is_cpu))
        elif isinstance(value, Tensor):
            fields.append(Field(name, _OBJECT, pickle.dumps(value.detach().to("cpu", copy=True)), value.is_cpu))
        else:
            fields.append(Field(name, _OBJECT, pickle.dumps(value), True))
    return tuple(fields)


def _share_table(
    own: Entries, told: Mapping[int, Outline], keys: Sequence[int], distinct: Sequence[Outline], comm: Communicator
) -> tuple[dict[int, Outline], dict[tuple[str, torch.dtype], dict[int, Tensor]]]:
    """Each key's outline, and by name and dtype its scalars. A table has a row of bytes for each key."""
    numbers = {outline: number for number, outline in enumerate(distinct, 1)}
    columns = list(dict.fromkeys((f.name, f.content) for outline in distinct for f in outline if f.kind == _SCALAR))
    rows, device = {key: row for row, key in enumerate(keys)}, buffer_device(comm)
    parts = [torch.tensor([numbers[told[key]] if key in told else 0 for key in keys], device=device)]
    parts += [torch.zeros(len(keys), dtype=dtype, device=device) for _, dtype in columns]
    holders = defaultdict(list)
    for key, outline in told.items():
        for name, kind, dtype, _ in outline:
            if kind == _SCALAR:
                holders[name, dtype, own[key][name].device].append(key)
    for (name, dtype, _), alike in holders.items():
        values = torch.stack([own[key][name] for key in alike]).to(device)
        parts[1 + columns.index((name, dtype))][[rows[key] for key in alike]] = values
    table = torch.cat([part.view(torch.uint8) for part in parts])
    comm.all_reduce(table, CALL, dist.ReduceOp.MAX).wait()  # all ranks but one have zeros, so every bit is kept
    received = table.cpu().split([part.nbytes for part in parts])
    first, *rest = (data.clone().view(part.dtype) for data, part in zip(received, parts, strict=True))
    outlines = {key: distinct[number - 1] for key, number in zip(keys, first.tolist(), strict=True) if number}
    return outlines, {
        column: dict(zip(keys, torch.ops.aten.unbind_copy(values), strict=True))
        for column, values in zip(columns, rest, strict=True)
    }


def _without_elements(outline: Outline, scalars: Mapping[Any, Mapping[int, Tensor]], key: int) -> dict[str, Any]:
    return {
        name: None if kind == _ELEMENTS else scalars[name, content][key] if kind == _SCALAR else pickle.loads(content)
        for name, kind, content, _ in outline
    }


def _gather_bucket(
    bucket: Bucket,
    pieces: Mapping[int, Tensor],
    whole: Tensor | None,
    scratch: Tensor,
    dtype: torch.dtype,
    comm: Communicator,
) -> None:
    """Fill ``whole``, if given, from each rank's ``pieces``. Each message holds the same stretch of every shard."""
    layout = bucket.layout
    flats = [(layout.place_in_shard(i, bucket.rank), bucket.in_memory_order(i, piece)) for i, piece in pieces.items()]
    step = scratch.numel() // dtype.itemsize // layout.shards
    for start in range(0, layout.shard_size, step):
        count = min(step, layout.shard_size - start)
        in_place = whole is not None and scratch.is_cpu and count == layout.shard_size
        message = whole if whole is not None and in_place else scratch.view(dtype)[: count * layout.shards]
        stretches = message.view(layout.shards, count)
        own = stretches[bucket.rank]
        for place, flat in flats:
            size = flat.numel()
            first, last = max(place, start), min(place + size, start + count)
            if first < last:
                own[first - start : last - start] = flat if last - first == size else flat[first - place : last - place]
        comm.all_gather(message.view(torch.uint8), CALL).wait()
        if whole is not None and not in_place:
            whole.view(layout.shards, -1)[:, start : start + count].copy_(stretches)

"""Collectives on tensors and NumPy arrays. Autograd does not see them.

All take ``group``, a name or a group, by default the world. With ``async_op=True`` they return a ``Handle`` once all
members have made the call. ``stream`` is the CUDA stream to order the call on, by default the current one.

Members agree on a call before they check its arguments, so that a wrong argument raises on all of them.
"""

import operator
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, Generic, Literal, TypedDict, TypeVar, overload

import numpy as np
import torch
from torch import Tensor
from typing_extensions import (
    NamedTuple,  # generic on Python 3.10 too
    Unpack,
)

from lightning_coll.collectives.handle import Handle, on_stream
from lightning_coll.collectives.operand import Operand, is_read_only, summarize
from lightning_coll.collectives.reduction import Reduction
from lightning_coll.comm.backend import Transfer
from lightning_coll.comm.calls import turns
from lightning_coll.comm.group import describe, not_a_member
from lightning_coll.comm.groups import Group, groups
from lightning_coll.errors import RankMismatchError
from lightning_coll.process.eager import never_compiled
from lightning_coll.ranks import get_global_rank

A = TypeVar("A", Tensor, np.ndarray)
_Stream = torch.cuda.Stream | None
_Started = tuple[Transfer, Callable[[], Any]]

before_gather_v: list[Callable[[Any, Any], tuple[Any, Any]]] = []
"""Each may take rows out of ``all_gather_v``'s data and sizes. Evaluation removes its repeated samples."""


class _Where(TypedDict, total=False):
    group: str | Group | None
    stream: _Stream


class Gathered(NamedTuple, Generic[A]):
    """Segment ``i`` is ``values[offsets[i] : offsets[i] + sizes[i]]``."""

    values: A
    sizes: list[int]
    offsets: list[int]


@overload
def all_reduce(data: A, op: str = ..., *, async_op: Literal[False] = ..., **where: Unpack[_Where]) -> A: ...
@overload
def all_reduce(data: A, op: str = ..., *, async_op: Literal[True], **where: Unpack[_Where]) -> Handle[A]: ...
@never_compiled
def all_reduce(
    data: Any, op: str = "sum", *, group: str | Group | None = None, async_op: bool = False, stream: _Stream = None
) -> Any:
    """Reduce ``data`` over the members, in place, and return it.

    ``op`` is ``"sum"``, ``"mean"``, ``"product"``, ``"min"``, ``"max"``, ``"band"``, ``"bor"`` or ``"bxor"``.
    """
    group, call, operand = _agree("all_reduce", data, group, f"op={op!r}", writes=True)
    reduction = Reduction(op, operand.tensor.dtype, group.size)

    def start() -> _Started:
        encoded = reduction.encode(operand.flat(group.device))
        if reduction.native is not None:
            transfer = group.comm.all_reduce(encoded, call, reduction.native)
        else:
            rows = _rows(encoded.split(-(-encoded.numel() // group.size) or 1), group.size)
            received = torch.empty_like(rows)
            # Waiting here keeps the order of launches the same on all ranks, however they order their waits.
            group.comm.all_to_all(received.view(-1), rows.view(-1), call).wait()
            rows[group.rank] = reduction.fold(received)
            transfer = group.comm.all_gather(rows.view(-1), call)
            encoded = rows.view(-1)[: encoded.numel()]
        return transfer, lambda: data if group.size == 1 else operand.overwrite(reduction.decode(encoded))

    return _run(start, operand, group, async_op, stream)


@overload
def broadcast(data: A, root: int | None = ..., *, async_op: Literal[False] = ..., **where: Unpack[_Where]) -> A: ...
@overload
def broadcast(data: A, root: int | None = ..., *, async_op: Literal[True], **where: Unpack[_Where]) -> Handle[A]: ...
@never_compiled
def broadcast(
    data: Any,
    root: int | None = None,
    *,
    group: str | Group | None = None,
    async_op: bool = False,
    stream: _Stream = None,
) -> Any:
    """Overwrite ``data`` with that of global rank ``root``, by default the group's first, and return it."""
    group = groups.resolve(group)
    root = group.ranks[0] if root is None else root
    group, call, operand = _agree("broadcast", data, group, f"root={root}", writes=root != get_global_rank())
    if root not in group:
        raise not_a_member(root, group)
    source = group.ranks.index(root)

    def start() -> _Started:
        flat = operand.flat(group.device)
        transfer = group.comm.broadcast(flat.view(torch.uint8), source, call)
        return transfer, lambda: data if source == group.rank else operand.overwrite(flat)

    return _run(start, operand, group, async_op, stream)


@overload
def reduce_scatter(data: A, op: str = ..., *, async_op: Literal[False] = ..., **where: Unpack[_Where]) -> A: ...
@overload
def reduce_scatter(data: A, op: str = ..., *, async_op: Literal[True], **where: Unpack[_Where]) -> Handle[A]: ...
@never_compiled
def reduce_scatter(
    data: Any, op: str = "sum", *, group: str | Group | None = None, async_op: bool = False, stream: _Stream = None
) -> Any:
    """Reduce ``data`` over the members and return this rank's share of it. ``data`` is left as it is.

    The first dimension is cut as ``numpy.array_split`` cuts it. A 0-d input counts as one row.
    """
    group, call, operand = _agree("reduce_scatter", data, group, f"op={op!r}")
    reduction = Reduction(op, operand.tensor.dtype, group.size)

    def start() -> _Started:
        shares = reduction.encode(operand.flat(group.device)).view(operand.tensor.shape or 1).tensor_split(group.size)
        shape, rows = shares[group.rank].shape, _rows(shares, group.size)
        if reduction.native == torch.distributed.ReduceOp.SUM:
            transfer, received = group.comm.reduce_scatter(rows.view(-1), call), rows[group.rank, None]
        else:
            received = torch.empty_like(rows)
            transfer = group.comm.all_to_all(received.view(-1), rows.view(-1), call)
        return transfer, lambda: operand.new(reduction.decode(reduction.fold(received[:, : shape.numel()])).view(shape))

    return _run(start, operand, group, async_op, stream)


@overload
def all_gather(data: A, *, async_op: Literal[False] = ..., **where: Unpack[_Where]) -> A: ...
@overload
def all_gather(data: A, *, async_op: Literal[True], **where: Unpack[_Where]) -> Handle[A]: ...
@never_compiled
def all_gather(data: Any, *, group: str | Group | None = None, async_op: bool = False, stream: _Stream = None) -> Any:
    """Return every member's ``data``, stacked in rank order along a new first dimension."""
    group, call, operand = _agree("all_gather", data, group)

    def start() -> _Started:
        transfer, rows = _gather_rows(operand, operand.tensor.numel(), group, call)
        return transfer, lambda: operand.new(rows.view(group.size, *operand.tensor.shape))

    return _run(start, operand, group, async_op, stream)


@overload
def all_gather_v(
    data: A, sizes: Sequence[int] | None = ..., *, async_op: Literal[False] = ..., **where: Unpack[_Where]
) -> Gathered[A]: ...
@overload
def all_gather_v(
    data: A, sizes: Sequence[int] | None = ..., *, async_op: Literal[True], **where: Unpack[_Where]
) -> Handle[Gathered[A]]: ...
@never_compiled
def all_gather_v(
    data: Any,
    sizes: Sequence[int] | None = None,
    *,
    group: str | Group | None = None,
    async_op: bool = False,
    stream: _Stream = None,
) -> Any:
    """Join every member's ``data`` along the first dimension, whose length may differ by rank.

    ``sizes`` cuts this rank's rows into any number of segments; by default they are one. A 0-d input is one row.
    """
    group = groups.resolve(group)
    for adjust in before_gather_v:
        data, sizes = adjust(data, sizes)
    is_array = isinstance(data, Tensor | np.ndarray)
    length, *row_shape = (data.shape or (1,)) if is_array else (0,)
    kind = summarize(data).partition("[")[0]
    call = describe("all_gather_v", group, f"{kind}[{', '.join(map(str, ['any', *row_shape]))}]" if is_array else kind)
    _agree_on_transfer(call, group)
    lengths, segments = zip(*group.control.gather(call, (length, _segments(sizes, length))), strict=True)
    operand = Operand(data, "all_gather_v")
    for rank, problem in zip(group.ranks, segments, strict=True):
        if isinstance(problem, str):
            raise ValueError(f"all_gather_v on rank {rank}: {problem}")
    all_sizes = [size for of_rank in segments for size in of_rank]
    offsets = [0, *accumulate(all_sizes)][:-1]
    width = torch.Size(row_shape).numel()

    def start() -> _Started:
        transfer, rows = _gather_rows(operand, max(lengths) * width, group, call)

        def finish() -> Gathered[Any]:
            parts = [row[: count * width].view(torch.uint8) for row, count in zip(rows, lengths, strict=True)]
            values = rows.new_empty(sum(lengths) * width)
            torch.cat(parts, out=values.view(torch.uint8))
            return Gathered(operand.new(values.view(sum(lengths), *row_shape)), all_sizes, offsets)

        return transfer, finish

    return _run(start, operand, group, async_op, stream)


def _agree(
    name: str, data: Any, group: str | Group | None, *details: str, writes: bool = False
) -> tuple[Group, str, Operand]:
    group = groups.resolve(group)
    call = describe(name, group, summarize(data), *details)
    _agree_on_transfer(call, group, cannot_write=writes and is_read_only(data))
    return group, call, Operand(data, name)


def _agree_on_transfer(call: str, group: Group, cannot_write: bool = False) -> None:
    """Raise unless every member is in ``call``, at the same place on the data channel, with room for the result."""
    turn = 0 if group.process_group is None else turns().get(group.process_group.group_name, 0)
    culprit = group.ranks[group.rank] if cannot_write else -1
    latest, negated_earliest, culprit = group.control.all_max(call, [turn, -turn, culprit])
    if latest != -negated_earliest:
        counts = dict(zip(group.ranks, group.control.gather(call, turn), strict=True))
        raise RankMismatchError(
            f"{call} would be paired with another transfer: so far the ranks have started {counts}. "
            "Call it outside the backward pass, where gradients may leave at different moments on each rank."
        )
    if culprit >= 0:
        raise ValueError(f"{call} works in place, but rank {culprit} passed read-only or expanded data. Pass a copy.")


def _run(start: Callable[[], _Started], operand: Operand, group: Group, async_op: bool, stream: _Stream) -> Any:
    if stream is None:
        device = operand.tensor.device if operand.tensor.is_cuda else group.device
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
    elif not isinstance(stream, torch.cuda.Stream):
        raise TypeError(f"stream={stream!r}: expected a torch.cuda.Stream, or None.")
    elif operand.tensor.is_cuda:
        operand.tensor.record_stream(stream)  # the caller may drop it before that stream has read it
    # A tensor that was made during evaluation can be changed in inference mode only.
    with on_stream(stream), torch.inference_mode(operand.tensor.is_inference()):
        handle = Handle(*start(), stream)
        return handle if async_op else handle.wait()


def _rows(parts: Sequence[Tensor], count: int) -> Tensor:
    """``count`` rows that start with ``parts`` and end in zeros. The first part is the longest."""
    rows = parts[0].new_empty(count, parts[0].numel())
    rows[len(parts) :] = 0
    for row, part in zip(rows, parts, strict=False):
        row[: part.numel()] = part.reshape(-1)
        row[part.numel() :] = 0
    return rows


def _gather_rows(operand: Operand, width: int, group: Group, call: str) -> tuple[Transfer, Tensor]:
    """Start filling one row per rank. Data moves as bytes, which every backend takes."""
    own = operand.flat(group.device)
    flat = own.new_empty(group.size * width)
    raw = flat.view(torch.uint8)
    row = raw.view(group.size, width * own.itemsize)[group.rank]
    row[: own.nbytes] = own.view(torch.uint8)
    row[own.nbytes :] = 0
    return group.comm.all_gather(raw, call), flat.view(group.size, width)


def _segments(sizes: Any, length: int) -> list[int] | str:
    """This rank's segment sizes, or what is wrong with them, for all ranks to raise."""
    try:
        segments = [length] if sizes is None else [operator.index(size) for size in sizes]
    except TypeError:
        return f"sizes={sizes!r} must be a list of integers."
    if sum(segments) != length or min(segments, default=0) < 0:
        return f"sizes={segments} must not be negative, and must add up to the length of its data, {length}."
    return segments

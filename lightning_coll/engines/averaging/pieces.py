"""One rank's piece of a tensor, and how the ranks' pieces are joined."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from lightning_coll.comm.groups import groups
from lightning_coll.engines.checkpoints.sharing import choose_channel
from lightning_coll.engines.parallel.layout import round_up
from lightning_coll.engines.parallel.replicas import writable

_MESSAGE_BYTES = 2**25
_LEAST_MESSAGE_BYTES = 2**16
_LEAST_MESSAGES = 16  # so that a message is small beside a small model too


@dataclass(eq=False)
class Piece:
    """The elements ``span`` of ``tensor``, counted in the memory order that ``strides`` give."""

    tensor: Tensor
    shape: torch.Size
    strides: tuple[int, ...]
    span: range
    is_cut: bool
    """Whether the ranks share the tensor. If not, each has all of its own."""

    def read(self) -> Tensor:
        """It may be a view."""
        return self.part_of(self.tensor)

    def part_of(self, whole: Tensor) -> Tensor:
        return self._flat(whole)[self.span.start : self.span.stop] if self.span else whole.data.new_empty(0)

    def write(self, values: Tensor, start: int) -> None:
        """Set the tensor's elements from ``start`` on."""
        if not len(values):
            return
        with torch.inference_mode(self.tensor.is_inference()):  # as a buffer is that validation has made
            flat = self._flat(self.tensor)
            flat[start : start + len(values)] = values
            if flat.data_ptr() != self.tensor.data_ptr():
                writable(self.tensor).copy_(writable(self.shaped(flat), like=self.tensor))

    def shaped(self, flat: Tensor) -> Tensor:
        return flat.as_strided(self.shape, self.strides)

    def _flat(self, whole: Tensor) -> Tensor:
        data = whole.data
        if data.stride() != self.strides:
            data = data.new_empty_strided(self.shape, self.strides).copy_(data)
        return data.as_strided((data.numel(),), (1,))


P = TypeVar("P", bound=Piece)


def dense_strides(tensor: Tensor) -> tuple[int, ...]:
    return (tensor if tensor.is_contiguous() else torch.empty_like(tensor, device="meta")).stride()


def copy_overlap(target: Tensor, target_start: int, source: Tensor, source_start: int) -> None:
    """Both are stretches of one flat tensor, and begin at the given elements of it."""
    first, last = max(target_start, source_start), min(target_start + len(target), source_start + len(source))
    if first < last:
        target[first - target_start : last - target_start] = source[first - source_start : last - source_start]


def join(own: Mapping[P, Tensor], world: int, call: str) -> Iterator[tuple[P, int, Tensor]]:
    """Yield all elements of each piece's tensor, in stretches with their starts, from each rank's ``own``. Collective.

    A stretch is valid until the next one. Every element has one owner and the others send zeros, so a sum of integers
    keeps every bit, and no rank needs to know the others' spans.
    """
    kinds = defaultdict(list)
    for piece, values in own.items():
        if piece.is_cut and world > 1:
            kinds[values.dtype].append(piece)
        else:
            yield piece, 0, values
    total = sum(piece.shape.numel() * dtype.itemsize for dtype, pieces in kinds.items() for piece in pieces)
    if not total:
        return
    size = round_up(min(max(total // _LEAST_MESSAGES, _LEAST_MESSAGE_BYTES), _MESSAGE_BYTES))
    comm, buffer = choose_channel(groups.world, f"{call} ({total} bytes)", size)
    for dtype, pieces in kinds.items():
        for stretches in _messages(pieces, size // dtype.itemsize):
            counts = [count for _, _, count in stretches]
            message = buffer[: round_up(sum(counts) * dtype.itemsize)].zero_()
            parts = message.view(dtype)[: sum(counts)].split(counts)
            for (piece, start, _), part in zip(stretches, parts, strict=True):
                copy_overlap(part, start, own[piece], piece.span.start)
            comm.all_reduce(message.view(torch.int32), call).wait()
            for (piece, start, _), part in zip(stretches, parts, strict=True):
                yield piece, start, part


def _messages(pieces: Sequence[P], capacity: int) -> Iterator[list[tuple[P, int, int]]]:
    """Each is a list of tensors with a start and a count. All but the last are full."""
    message: list[tuple[P, int, int]] = []
    room = capacity
    for piece in pieces:
        start, size = 0, piece.shape.numel()
        while start < size:
            count = min(room, size - start)
            message.append((piece, start, count))
            start, room = start + count, room - count
            if not room:
                yield message
                message, room = [], capacity
    if message:
        yield message

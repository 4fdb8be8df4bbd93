"""Point-in-time host copies of a checkpoint."""

import io
import math
import pickle
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

UNPICKLABLE = (pickle.PicklingError, AttributeError, TypeError)
"""What pickle raises for an object that it cannot handle."""


class View(NamedTuple):
    """Where one tensor lies in the blocks."""

    block: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    requires_grad: bool
    attributes: dict[str, Any]


class Packed(NamedTuple):
    """Any picklable object, taken apart. Tensors that overlap share a block; a block holds little else."""

    skeleton: bytes
    views: list[View]
    blocks: list[Tensor]

    def unpack(self) -> Any:
        """Rebuild the object over the blocks."""
        tensors = []
        for view in self.views:
            block = self.blocks[view.block]
            tensor = block.as_strided(view.shape, view.strides, block.storage_offset() + view.offset).detach()
            vars(tensor).update(view.attributes)
            tensors.append(tensor.requires_grad_(view.requires_grad))
        unpickler = _Unpickler(io.BytesIO(self.skeleton))
        unpickler.tensors = tensors
        return unpickler.load()


def pack(value: Any) -> Packed:
    """Take ``value`` apart. The blocks are flat, and are views of its own tensors wherever that wastes nothing."""
    buffer = io.BytesIO()
    pickler = _Pickler(buffer)
    pickler.dump(value)
    tensors = pickler.tensors
    blocks: list[Tensor] = []
    views: dict[int, View] = {}

    def place(index: int, offset: int, strides: Sequence[int]) -> None:
        tensor = tensors[index]
        shape = tuple(tensor.shape)
        views[index] = View(len(blocks) - 1, offset, shape, tuple(strides), tensor.requires_grad, dict(vars(tensor)))

    for members in _overlapping(tensors):
        start = int(tensors[members[0]].storage_offset())
        length = max(_end(tensors[index]) for index in members) - start
        distinct = defaultdict(list)
        for index in members:
            distinct[tensors[index].storage_offset(), tensors[index].shape, tensors[index].stride()].append(index)
        if length <= sum(tensors[same[0]].numel() for same in distinct.values()):
            blocks.append(tensors[members[0]].detach().as_strided((length,), (1,), start))
            for index in members:
                place(index, int(tensors[index].storage_offset()) - start, tensors[index].stride())
            continue
        for same in distinct.values():  # mostly gaps, as in a column of a matrix
            dense = tensors[same[0]].detach().contiguous()
            blocks.append(dense.view(-1))
            for index in same:
                place(index, 0, dense.stride())
    return Packed(buffer.getvalue(), [views[index] for index in range(len(tensors))], blocks)


class Snapshots:
    """Takes snapshots into the same memory each time, since fresh pages cost several times what the copy does."""

    def __init__(self) -> None:
        self._spare: dict[tuple[torch.dtype, int], list[Tensor]] = defaultdict(list)
        self._lent: list[Tensor] = []

    def lend(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A dense, unset tensor to fill for the next snapshot. This overwrites the previous one."""
        same = self._spare[dtype, math.prod(shape)]
        with torch.inference_mode(False):
            self._lent.append(same.pop() if same else torch.empty(math.prod(shape), dtype=dtype, device="cpu"))
            return self._lent[-1].as_strided(shape, strides)

    def take(self, value: Any, stable: Collection[int] | None = ()) -> Any:
        """Copy ``value`` to the host. This overwrites the previous snapshot.

        Args:
            value: Anything picklable.
            stable: Addresses of host storages that will not change while the snapshot is in use, and so need no
                copy; ``None`` for all.
        """
        with torch.inference_mode(False):
            packed = pack(value)
            copied = [index for index, block in enumerate(packed.blocks) if not _can_share(block, stable)]
            buffers = self._reserve([packed.blocks[index] for index in copied])
            for index, buffer in zip(copied, buffers, strict=True):
                packed.blocks[index] = buffer.copy_(packed.blocks[index])
            return packed.unpack()

    def release(self) -> None:
        """Stop reusing the memory. The last snapshot stays valid."""
        self._spare.clear()
        self._lent.clear()

    def _reserve(self, blocks: Sequence[Tensor]) -> list[Tensor]:
        found = [same.pop() if (same := self._spare[block.dtype, block.numel()]) else None for block in blocks]
        self._spare.clear()  # before anything new is allocated
        buffers = [
            torch.empty(block.shape, dtype=block.dtype, device="cpu") if buffer is None else buffer
            for block, buffer in zip(blocks, found, strict=True)
        ]
        for buffer in (*buffers, *self._lent):
            self._spare[buffer.dtype, buffer.numel()].append(buffer)
        self._lent.clear()
        return buffers


def storage_addresses(value: Any) -> set[int]:
    """The storages of the tensors in nested dicts and lists."""
    if isinstance(value, dict | list | tuple):
        return set().union(*map(storage_addresses, value.values() if isinstance(value, dict) else value))
    return {value.untyped_storage().data_ptr()} if _is_plain(value) else set()


def _can_share(block: Tensor, stable: Collection[int] | None) -> bool:
    storage = block.untyped_storage()
    is_stable = stable is None or storage.data_ptr() in stable
    return is_stable and block.is_cpu and block.nbytes == storage.nbytes()


def _is_plain(value: Any) -> bool:
    """Others pickle themselves; parameters, sparse tensors and most subclasses do so in terms of plain ones."""
    return (
        type(value) is Tensor
        and value.layout is torch.strided
        and not (value.is_quantized or value.is_meta or value.is_nested or value.is_conj() or value.is_neg())
    )


def _end(tensor: Tensor) -> int:
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return int(tensor.storage_offset()) + (reach + 1 if tensor.numel() else 0)


def _overlapping(tensors: Sequence[Tensor]) -> Iterator[list[int]]:
    """Groups of indices, each sorted by offset, whose tensors' spans overlap in one storage."""
    storages = defaultdict(list)
    for index, tensor in enumerate(tensors):
        storages[tensor.device, tensor.untyped_storage().data_ptr(), tensor.dtype].append(index)
    for indices in storages.values():
        group: list[int] = []
        end = 0
        for index in sorted(indices, key=lambda index: tensors[index].storage_offset()):
            if group and tensors[index].storage_offset() >= end:
                yield group
                group = []
            group.append(index)
            end = max(end, _end(tensors[index]))
        yield group


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.tensors: list[Tensor] = []
        self._indices: dict[int, int] = {}

    def persistent_id(self, value: Any) -> int | None:
        if type(value) is not Tensor or not _is_plain(value):
            return None
        index = self._indices.setdefault(id(value), len(self.tensors))
        if index == len(self.tensors):
            self.tensors.append(value)
        return index


class _Unpickler(pickle.Unpickler):
    tensors: list[Tensor]

    def persistent_load(self, index: int) -> Tensor:
        return self.tensors[index]

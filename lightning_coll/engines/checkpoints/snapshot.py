"""Point-in-time host copies of a checkpoint."""

import io
import pickle
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_coll.engines.checkpoints.host_memory import Arena, copy_to_host
from lightning_coll.engines.checkpoints.quick_pickle import is_plain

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
    views: list[View | int]
    """A number stands for that block as it is."""
    blocks: list[Tensor]

    def unpack(self) -> Any:
        """Rebuild the object over the blocks."""
        tensors = []
        for view in self.views:
            if isinstance(view, int):
                tensors.append(self.blocks[view])
                continue
            block = self.blocks[view.block]
            tensor = block.as_strided(view.shape, view.strides, block.storage_offset() + view.offset).detach()
            vars(tensor).update(view.attributes)
            tensors.append(tensor.requires_grad_(view.requires_grad))
        unpickler = _Unpickler(io.BytesIO(self.skeleton))
        unpickler.tensors = tensors
        return unpickler.load()


def pack(value: Any) -> Packed:
    """Take ``value`` apart. The blocks are contiguous, and use its own memory wherever that wastes nothing."""
    buffer = io.BytesIO()
    pickler = _Pickler(buffer)
    pickler.dump(value)
    tensors = pickler.tensors
    blocks: list[Tensor] = []
    views: dict[int, View | int] = {}

    def place(index: int, offset: int, strides: Sequence[int]) -> None:
        tensor = tensors[index]
        shape = tuple(tensor.shape)
        views[index] = View(len(blocks) - 1, offset, shape, tuple(strides), tensor.requires_grad, dict(vars(tensor)))

    for members in _overlapping(tensors):
        first = tensors[members[0]]
        # A dimension of one may have any stride, which tells a 1x1 convolution's memory format.
        has_usual_strides = first.is_contiguous() and 1 not in first.shape
        if len(members) == 1 and has_usual_strides and not first.requires_grad and not vars(first):
            views[members[0]] = len(blocks)
            blocks.append(first)
            continue
        start = int(first.storage_offset())
        length = max(_end(tensors[index]) for index in members) - start
        distinct = defaultdict(list)
        for index in members:
            distinct[tensors[index].storage_offset(), tensors[index].shape, tensors[index].stride()].append(index)
        if length <= sum(tensors[same[0]].numel() for same in distinct.values()):
            blocks.append(first.detach().as_strided((length,), (1,), start))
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
    """Takes snapshots into the same memory each time. With ``pin``, memory that has to be added is page-locked."""

    def __init__(self) -> None:
        self._arena = Arena()
        self._has_begun = False
        """Memory has been lent for the next snapshot."""

    def lend(self, count: int, dtype: torch.dtype, pin: bool = False) -> Tensor:
        """A flat, unset tensor to fill for the next snapshot. This overwrites the previous one."""
        self._begin()
        with torch.inference_mode(False):
            return self._arena.empty((count,), dtype, count * dtype.itemsize, pin)

    def take(self, value: Any, stable: Collection[int] | None = (), pin: bool = False) -> Any:
        """Copy ``value`` to the host. This overwrites the previous snapshot.

        Args:
            value: Anything picklable.
            stable: Addresses of host storages that will not change while the snapshot is in use, and so need no
                copy; ``None`` for all.
        """
        self._begin()
        self._has_begun = False
        with torch.inference_mode(False):
            packed = pack(value)
            blocks = packed.blocks
            copied = [index for index, block in enumerate(blocks) if not _can_share(block, stable)]
            copied.sort(key=lambda index: -blocks[index].nbytes)  # the small ones fill what the large ones leave
            sources = [blocks[index] for index in copied]
            for index, source in zip(copied, sources, strict=True):
                blocks[index] = self._arena.empty(source.shape, source.dtype, source.nbytes, pin)
            self._arena.trim()
            copy_to_host([blocks[index] for index in copied], sources)
            return packed.unpack()

    def release(self) -> None:
        """Stop reusing the memory. The last snapshot stays valid."""
        self._arena = Arena()

    def _begin(self) -> None:
        if not self._has_begun:
            self._arena.rewind()
        self._has_begun = True


def storage_addresses(value: Any) -> set[int]:
    """The storages of the tensors in nested dicts and lists."""
    found, left = set(), [value]
    while left:
        if is_plain(item := left.pop()):
            found.add(item.untyped_storage().data_ptr())
        elif isinstance(item, dict | list | tuple):
            left.extend(item.values() if isinstance(item, dict) else item)
    return found


def _can_share(block: Tensor, stable: Collection[int] | None) -> bool:
    storage = block.untyped_storage()
    is_stable = stable is None or storage.data_ptr() in stable
    return is_stable and block.is_cpu and block.nbytes == storage.nbytes()


def _end(tensor: Tensor) -> int:
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return int(tensor.storage_offset()) + (reach + 1 if tensor.numel() else 0)


def _overlapping(tensors: Sequence[Tensor]) -> Iterator[list[int]]:
    """Groups of indices, each sorted by offset, whose tensors' spans overlap in one storage."""
    storages = defaultdict(list)
    for index, tensor in enumerate(tensors):
        storages[tensor.device, tensor.untyped_storage().data_ptr(), tensor.dtype].append(index)
    for indices in storages.values():
        if len(indices) == 1:
            yield indices
            continue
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
        if type(value) is not Tensor or not is_plain(value):
            return None
        index = self._indices.setdefault(id(value), len(self.tensors))
        if index == len(self.tensors):
            self.tensors.append(value)
        return index


class _Unpickler(pickle.Unpickler):
    tensors: list[Tensor]

    def persistent_load(self, index: int) -> Tensor:
        return self.tensors[index]

"""Assigns parameters to buckets. A parameter keeps its place for good, since optimizer state is cut along it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_coll.engines.parallel.layout import Layout, split
from lightning_coll.engines.parallel.owners import Owners

USUAL_MB = 25.0
_MB_PER_HOP = 3.0
_LARGEST_DEFAULT_MB = 400.0  # up to three buckets take memory at once
# Below this mean size, a call per tensor costs more than a second pass over the bucket.
_SMALL_TENSOR = 2**14
_LARGE_TENSOR = 2**18


class Bucket:
    """Parameters of one dtype and device, laid out in a flat tensor of which this rank owns one shard."""

    def __init__(self, index: int, params: Sequence[Tensor], rank: int, world: int) -> None:
        self.index = index
        self.label = f"gradient bucket {index}"
        self.params = list(params)
        self.rank = rank
        self.layout = Layout.of([param.numel() for param in params], world)
        self.dtype, self.device = _grad_dtype(params[0]), params[0].device
        """The dtype is the gradients', which is wider than that of weights that have masters."""
        self.shapes = [param.shape for param in params]
        self.strides = [(p if p.is_contiguous() else torch.empty_like(p, device="meta")).stride() for p in params]
        self._is_coarse = self.layout.size >= _SMALL_TENSOR * len(params)

    @cached_property
    def owned(self) -> list[range]:
        """Per parameter, the elements that this rank owns."""
        owned = [range(0)] * len(self.params)
        for i in self.layout.touching(self.rank):
            owned[i] = self.layout.owned(i, self.rank)
        return owned

    def zeros(self, size: int | None = None) -> Tensor:
        return torch.zeros(self.layout.size if size is None else size, dtype=self.dtype, device=self.device)

    def shard_of(self, flat: Tensor) -> Tensor:
        return flat.view(self.layout.shards, -1)[self.rank]

    def is_cut(self, i: int) -> bool:
        """Whether this rank owns some of parameter ``i``, but not all."""
        return 0 < len(self.owned[i]) < self.layout.sizes[i]

    def views(self, flat: Tensor) -> list[Tensor]:
        """One view per parameter, with its shape and memory format."""
        start = flat.storage_offset()
        return list(map(flat.as_strided, self.shapes, self.strides, [start + offset for offset in self.layout.offsets]))

    def owned_views(self, shard: Tensor) -> list[Tensor | None]:
        """Per parameter, what this rank owns of it: all of it in its own shape, a 1-D piece, or None."""
        views: list[Tensor | None] = [None] * len(self.params)
        layout, start = self.layout, shard.storage_offset() - self.rank * self.layout.shard_size
        for i in layout.touching(self.rank):
            if len(self.owned[i]) == layout.sizes[i]:
                views[i] = shard.as_strided(self.shapes[i], self.strides[i], start + layout.offsets[i])
        for i, piece in self.cut_views(shard).items():
            views[i] = piece
        return views

    def cut_views(self, shard: Tensor) -> dict[int, Tensor]:
        """The 1-D pieces among ``owned_views``, by position."""
        touching = self.layout.touching(self.rank)
        cuts = filter(self.is_cut, {touching[0], touching[-1]})
        return {i: shard.narrow(0, self.layout.place_in_shard(i, self.rank), len(self.owned[i])) for i in cuts}

    def owned_part(self, i: int, whole: Tensor) -> Tensor:
        """What this rank owns of a tensor like parameter ``i``, in the form that ``owned_views`` gives."""
        return self.in_memory_order(i, whole)[self.owned[i].start : self.owned[i].stop] if self.is_cut(i) else whole

    def in_memory_order(self, i: int, value: Tensor) -> Tensor:
        """A tensor like parameter ``i`` as a flat one, in the order of that parameter's memory. A piece stays as is."""
        if value.shape != self.shapes[i]:
            return value
        if value.stride() != self.strides[i]:
            value = self.shaped(i, value.new_empty(value.numel())).copy_(value)
        return value.as_strided((value.numel(),), (1,))

    def shaped(self, i: int, flat: Tensor) -> Tensor:
        return flat.as_strided(self.shapes[i], self.strides[i])

    def is_large(self, i: int) -> bool:
        """Whether parameter ``i`` may be packed ahead of the others."""
        return self._is_coarse and self.layout.sizes[i] >= _LARGE_TENSOR

    def pack(self, flat: Tensor, views: list[Tensor], scale: float, ahead: Collection[int] = ()) -> set[int]:
        """Move the parameters' gradients into ``flat``, scaled. Return the positions that had none.

        Those that were packed ``ahead`` are there already, and any more that has come for them is added.
        """
        sources: list = [param.grad for param in self.params]
        if True in [source.is_sparse for source in sources if source is not None]:
            raise SparseGradient(next(p for p in self.params if p.grad is not None and p.grad.is_sparse))
        for i in ahead:
            if sources[i] is not None:
                views[i].add_(sources[i], alpha=scale)
                sources[i] = None
        missing = {i for i, source in enumerate(sources) if source is None}
        if missing:
            if empty := [views[i] for i in missing if i not in ahead]:
                torch._foreach_zero_(empty)
            views = [view for i, view in enumerate(views) if i not in missing]
            sources = [source for source in sources if source is not None]
        if scale != 1 and self._is_coarse:
            for view, source in zip(views, sources, strict=True):
                # Else a bf16 gradient's product would be rounded to bf16.
                torch.mul(source if source.dtype == view.dtype else view.copy_(source), scale, out=view)
        elif sources:
            torch._foreach_copy_(views, sources)
            if scale != 1:
                flat.mul_(scale)
        for param in self.params:
            param.grad = None  # a late gradient must not be added to memory that is being sent
        return missing.difference(ahead)

    @cached_property
    def padding(self) -> Tensor:
        return torch.from_numpy(np.fromiter(self.layout.padding(), np.int64)).to(self.device)


class SparseGradient(Exception):
    """``args[0]`` is a parameter whose gradient does not fit a flat bucket."""


class Buckets:
    """All buckets, in the order in which they are sent.

    ``hops`` is the number of ranks that an exchange visits one by one, at a fixed cost each. With no ``capacity_mb``,
    buckets grow with it.
    """

    def __init__(self, capacity_mb: float | None, rank: int, world: int, hops: int = 1) -> None:
        self.capacity_mb = capacity_mb or min(max(USUAL_MB, _MB_PER_HOP * hops), _LARGEST_DEFAULT_MB)
        self.capacity_bytes = max(int(self.capacity_mb * 2**20), 1)
        # The link idles until the first bucket is full, and nothing hides the last one's transfer, so both are small.
        self._end_bytes = 2**20 if capacity_mb else int(self.capacity_bytes / USUAL_MB)
        self.rank, self.world = rank, world
        self._buckets: list[Bucket] = []
        self.places: dict[Tensor, tuple[Bucket, int]] = {}
        self._owners = Owners(self.places, world)

    def __iter__(self) -> Iterator[Bucket]:
        return iter(self._buckets)

    def __len__(self) -> int:
        return len(self._buckets)

    def add(self, params: Sequence[Tensor], kind: Callable[[Tensor], Hashable] = lambda _: None) -> None:
        """Place the new ones among ``params``, given in the order their gradients arrive. Kinds are not mixed."""
        position = {id(param): i for i, param in enumerate(params)}
        runs = []
        for alike in self._alike(params, kind):
            width = _grad_dtype(alike[0]).itemsize
            capacity, at_ends = self.capacity_bytes // width, self._end_bytes // width
            runs += [alike[run.start : run.stop] for run in split([p.numel() for p in alike], capacity, at_ends)]
        for run in sorted(runs, key=lambda run: position[id(run[-1])]):
            self._append(run)

    def add_as_is(self, params: Sequence[Tensor]) -> None:
        """Make one bucket of the new ones among ``params``, as an earlier run did."""
        for alike in self._alike(params, lambda _: None):
            self._append(alike)

    def keep_whole(self, optimizer: Optimizer) -> None:
        self._owners.add(optimizer)

    def owners_of(self, optimizer: Optimizer) -> dict[Tensor, int] | None:
        return self._owners.of(optimizer)

    def _alike(self, params: Sequence[Tensor], kind: Callable[[Tensor], Hashable]) -> Iterable[list[Tensor]]:
        kinds = defaultdict(list)
        for param in params:
            if param not in self.places:
                kinds[param.dtype, _grad_dtype(param), param.device, kind(param)].append(param)
        return kinds.values()

    def _append(self, params: Sequence[Tensor]) -> None:
        bucket = Bucket(len(self._buckets), params, self.rank, self.world)
        self._buckets.append(bucket)
        self.places.update({param: (bucket, i) for i, param in enumerate(params)})


def _grad_dtype(param: Tensor) -> torch.dtype:
    return (param.is_leaf and param.grad_dtype) or param.dtype


def real(flat: Tensor) -> Tensor:
    """``flat`` as the real numbers that backends can send."""
    return torch.view_as_real(flat).view(-1) if flat.is_complex() else flat

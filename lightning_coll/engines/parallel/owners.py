"""Which rank owns each tensor of the optimizers that need whole ones."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_coll.engines.parallel.layout import Layout

Kind = tuple[bool, bool]
"""Whether a tensor is a vector, and whether its optimizer keeps only statistics of rows and columns."""


class _Bucket(Protocol):
    layout: Layout
    dtype: torch.dtype


class Owners:
    """A parameter keeps its rank for good, and its optimizer state lies there.

    All optimizers are balanced together, but each kind of tensor apart. A vector weighs next to nothing, so one rank
    would get all of them, yet each costs as many calls as a matrix. Under Adafactor, a matrix is work but little state.
    """

    def __init__(self, places: Mapping[Tensor, tuple[_Bucket, int]], world: int) -> None:
        self._places, self._world = places, world
        self._ranks: WeakKeyDictionary[Optimizer, dict[Tensor, int]] = WeakKeyDictionary()
        self._loads: dict[Kind, list[int]] = {}

    def add(self, optimizer: Optimizer) -> None:
        """Give each of ``optimizer``'s tensors to one rank, wherever the shards are cut."""
        self._ranks.setdefault(optimizer, {})

    def of(self, optimizer: Optimizer) -> dict[Tensor, int] | None:
        """The ranks of its parameters that have a bucket by now. None if its state is cut along the shards."""
        if optimizer in self._ranks and any(self._new(optimizer)):
            self._deal()
        return self._ranks.get(optimizer)

    def _new(self, optimizer: Optimizer) -> Iterator[tuple[Tensor, dict[str, Any]]]:
        for group in optimizer.param_groups:
            yield from ((p, group) for p in group["params"] if p in self._places and p not in self._ranks[optimizer])

    def _deal(self) -> None:
        """Give each new parameter, largest first, to the rank with the least so far.

        Among an optimizer's parameters of one size, each goes to its home where it can, and then does not travel.
        """
        sets: dict[Kind, dict[tuple[int, Optimizer], dict[Tensor, int]]] = defaultdict(lambda: defaultdict(dict))
        for optimizer in list(self._ranks):
            is_factored = "adafactor" in type(optimizer).__name__.lower()
            for param, group in self._new(optimizer):
                bucket, i = self._places[param]
                size = param.numel() * bucket.dtype.itemsize * _moments(param, group, optimizer)
                sets[param.dim() < 2, is_factored][size, optimizer][param] = bucket.layout.home(i)
        for kind in sorted(sets):
            loads = self._loads.setdefault(kind, [0] * self._world)
            totals = map(sum, zip(*self._loads.values(), strict=True))
            queue = sorted(zip(loads, totals, range(self._world), strict=True))
            for (size, optimizer), homes in sorted(sets[kind].items(), key=lambda item: -item[0][0]):
                room: Counter[int] = Counter()
                for _ in homes:
                    load, total, rank = queue[0]
                    heapq.heapreplace(queue, (load + size, total + size, rank))
                    loads[rank] += size
                    room[rank] += 1
                _fill(self._ranks[optimizer], room, homes)


def _fill(ranks: dict[Tensor, int], room: Counter[int], homes: Mapping[Tensor, int]) -> None:
    for param, home in homes.items():
        if room[home]:
            room[home] -= 1
            ranks[param] = home
    ranks.update(zip([param for param in homes if param not in ranks], room.elements(), strict=True))


def _moments(param: Tensor, group: Mapping[str, Any], optimizer: Optimizer) -> int:
    """Owners are needed before there is state to measure. A flag such as ``use_muon=False`` means Adam's two."""
    entry = getattr(optimizer.state, "held", optimizer.state).get(param)
    flags = [*group.items(), *(entry.items() if isinstance(entry, dict) else ())]
    return 2 if any("muon" in str(name) and value is False for name, value in flags) else 1

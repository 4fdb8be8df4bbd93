"""Works out the state that a lost rank had of its own, such as its generators and its loaders' places, where it can.

The ranks compare that state now and then. A value that was alike every time, and still is on the ranks that are left,
is taken from those. One that differs by rank is taken from the last comparison, if no rank that is left has changed it
since. Any other value is gone.
"""

import hashlib
import io
import pickle
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_coll.comm.control import ControlChannel
from lightning_coll.engines.parallel.digest import tensor_digest
from lightning_coll.engines.watchdog.survivors import dumps, loads

Path = tuple[Any, ...]
Leaves = dict[Path, Any]

_CALL = "comparing what the ranks hold of their own"
_LARGEST = 2**15
"""Bytes of a value of which every rank keeps every rank's copy."""


class Gone(Exception):
    """The argument is the path of a value that cannot be worked out."""


class _OnDevice(NamedTuple):
    """A tensor in host memory that belongs on the rank's device."""

    tensor: Tensor


def flatten(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The leaves of nested dicts. Each dict is one too, so that an empty one is not forgotten."""
    yield path, {} if type(tree) is dict else tree
    for key, item in tree.items() if type(tree) is dict else ():
        yield from flatten(item, (*path, key))


def unflatten(leaves: Leaves, device: torch.device) -> Any:
    nodes: Leaves = {}
    for path, leaf in sorted(leaves.items(), key=lambda pair: len(pair[0])):
        nodes[path] = {} if type(leaf) is dict else leaf.tensor.to(device) if isinstance(leaf, _OnDevice) else leaf
        if path:
            nodes[path[:-1]][path[-1]] = nodes[path]
    return nodes[()]


def portable(leaves: Leaves) -> Leaves:
    """For another process, which has another device."""
    return {
        path: _OnDevice(leaf.cpu()) if isinstance(leaf, Tensor) and not leaf.is_cpu else leaf
        for path, leaf in leaves.items()
    }


class StandIns:
    def __init__(self) -> None:
        self._differing: set[Path] = set()
        self._ranks: list[dict[Path, tuple[bytes, bytes | None]]] = []
        """For each rank, the digests of those values at the last comparison, and their pickles if small."""

    def compare(self, own: Leaves, control: ControlChannel) -> None:
        """Collective. While all is alike it takes one small message."""
        own = portable(own)
        digests = {path: _digest(leaf) for path, leaf in own.items()}
        alike = sorted((repr(path), digest) for path, digest in digests.items() if path not in self._differing)
        mark = int.from_bytes(_digest(alike)[:7], "big")
        largest, negated_smallest = control.all_max(_CALL, [mark, -mark])
        if largest != -negated_smallest:
            first = control.broadcast(_CALL, digests, control.ranks[0])
            odd = {path for path in first.keys() | digests.keys() if first.get(path) != digests.get(path)}
            self._differing.update(*control.gather(_CALL, odd - self._differing))
        if self._differing:
            kept = {path: (digests[path], _if_small(own[path])) for path in self._differing & own.keys()}
            self._ranks = control.gather(_CALL, kept)

    def complete(self, known: Mapping[int, Leaves], size: int) -> list[Leaves]:
        """Every rank's leaves, given the ``portable`` ones of some ranks, which are all from one moment."""
        if len(known) == size:
            return [known[rank] for rank in range(size)]
        now = {rank: {path: _digest(leaf) for path, leaf in leaves.items()} for rank, leaves in known.items()}
        for path in sorted(self._differing.union(*now.values()), key=repr):
            found = [digests.get(path) for digests in now.values()]
            if path[-1:] == ("place",) and path[0] in ("data", "by loader"):
                is_known = False  # in uneven data, no two are alike for long
            elif path not in self._differing:
                is_known = len(set(found)) == 1
            else:
                is_known = found == [self._ranks[rank].get(path, [None])[0] for rank in now]
            if not is_known:
                raise Gone(path)
        alike = {path: leaf for path, leaf in next(iter(known.values())).items() if path not in self._differing}
        return [known[rank] if rank in known else alike | self._earlier(rank) for rank in range(size)]

    def _earlier(self, rank: int) -> Leaves:
        leaves = {}
        for path, (_, content) in self._ranks[rank].items() if self._differing else ():
            if content is None:
                raise Gone(path)
            leaves[path] = loads(content)
        return leaves


class FirstRankOnly:
    """Notices values that change on the first rank alone. A checkpoint holds that rank's, and no other has them."""

    def __init__(self) -> None:
        self._first: dict[Path, bytes] | None = None
        self._odd_buffers: set[Path] = set()
        self.found: Path | None = None
        """One that this rank lacks."""

    def compare(self, own: Leaves, buffers: Mapping[str, int], control: ControlChannel) -> None:
        """Collective. ``buffers`` are sums, which must even be equal: the next broadcast would spread rank 0's."""
        small = {path: leaf for path, leaf in own.items() if getattr(leaf, "nbytes", 0) <= _LARGEST}
        now = {path: _digest(len(leaf) if isinstance(leaf, list) else leaf) for path, leaf in small.items()}
        first = self._first = now if self._first is None else self._first
        changed = [path for path in now if now[path] != first.get(path)]
        mark = int.from_bytes(_digest(dict(buffers))[:7], "big")
        has_changed, largest, negated_smallest = control.all_max(_CALL, [bool(changed), mark, -mark])
        if largest != -negated_smallest:
            theirs = control.broadcast(_CALL, buffers, control.ranks[0])
            self._odd_buffers.update(("the buffer " + key,) for key in theirs if theirs[key] != buffers.get(key))
        lacking = set(control.broadcast(_CALL, changed, control.ranks[0]) if has_changed else ()).difference(changed)
        self.found = min(lacking | self._odd_buffers, key=repr, default=None)


def _if_small(leaf: Any) -> bytes | None:
    content = dumps(leaf)
    return content if len(content) <= _LARGEST else None


class _Hasher(pickle.Pickler):
    def persistent_id(self, value: Any) -> bytes | None:
        return tensor_digest(value).hex() if isinstance(value, Tensor) else None  # type: ignore[return-value]


def _digest(value: Any) -> bytes:
    if type(value) in (type(None), bool, int, float, str):
        return repr(value).encode()
    hasher = _Hasher(file := io.BytesIO())
    hasher.fast = True  # else equal values differ by which of their parts are one object
    try:
        hasher.dump(value)
    except (ValueError, RecursionError):  # it holds itself
        _Hasher(file := io.BytesIO()).dump(value)
    return hashlib.sha256(file.getvalue()).digest()[:16]


def name_of(path: Sequence[Any]) -> str:
    return "/".join(map(str, path))

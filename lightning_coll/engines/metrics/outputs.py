"""Outputs that the user's code collects in lists, and which of their rows come from repeated samples."""

import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate, pairwise
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_coll.process.call_site import user_line
from lightning_coll.process.logs import get_logger
from lightning_coll.ranks import get_global_rank

log = get_logger(__name__)

_Array = Tensor | np.ndarray


class _Column(NamedTuple):
    """What joining one field of a list's items would give."""

    parts: list[Any]
    counts: np.ndarray
    """For each row, whether it counts."""
    part_counts: Sequence[bool] = ()

    def equals(self, data: _Array) -> bool:
        with suppress(TypeError, ValueError, RuntimeError):
            flat = torch.as_tensor(data).flatten()
            joined = torch.cat([torch.as_tensor(part).flatten().to(flat) for part in self.parts])
            return joined.shape == flat.shape and bool(((joined == flat) | joined.isnan() & flat.isnan()).all())
        return False


class _Mark(NamedTuple):
    """How much of a list's item counts."""

    item: Any = None
    share: float = 1
    """Of its rows, if the items are joined."""
    counts: bool = True
    """If they are stacked."""


class OutputTracker:
    """Watches the lists that some owners hold as attributes, or in dicts and lists that are."""

    def __init__(self, owners: Iterable[object]) -> None:
        self._owners = [weakref.ref(owner) for owner in owners]
        self._marks: dict[tuple[int, int], _Mark] = {}  # by the list and the place in it
        self._step: tuple[int | None, float] | None = None
        self._columns: list[_Column] | None = None
        self._has_repeats = False
        self._batches = 0  # begun in this pass
        self._warned: set[str | None] = set()

    @contextmanager
    def batch(self, size: int | None, share: float) -> Iterator[None]:
        """Around a batch of ``size`` samples, of which the first ``share`` counts. If it fails, it has left nothing."""
        before = {id(items): (items, items[:]) for items in self._lists()}
        self._step = (size, share) if share < 1 else None
        self._has_repeats |= share < 1
        try:
            yield
        except Exception:
            for items, earlier in (*before.values(), *self._begun_since(before)):
                del items[len(earlier) :]
            raise
        finally:
            self._step = None
        begun = self._begun_since(before) if self._batches == 1 else []  # a later batch may sum up real rows in one
        for items, earlier in (*before.values(), *begun):
            start, added = len(earlier), len(items) - len(earlier)
            # A doubled sample has left one item with two rows, or two items.
            by_items = added % 2 == 0 and any(_length(item) != 2 for item in items[start:])
            for at in range(start, len(items)):
                if size == 1 and added <= start:
                    items[at] = _unsqueezed(items[at], like=items[at - added])
                counts = at - start < added * share if added % 2 == 0 else share > 0
                if share < 1:
                    self._marks[id(items), at] = _Mark(items[at], counts if by_items else share, counts)

    def _begun_since(self, before: dict[int, tuple[list, list]]) -> list[tuple[list, list]]:
        """The new lists of any ``defaultdict(list)``. None if a list has lost items, which may have moved there."""
        now = {id(held): held for held in self._containers()}
        for key, (items, earlier) in before.items():
            if key not in now or len(items) < len(earlier) or not all(map(is_, items, earlier)):
                return []
        makers = [held for held in now.values() if isinstance(held, defaultdict) and held.default_factory is list]
        made = {id(items) for maker in makers for items in maker.values() if isinstance(items, list)}
        return [(items, []) for key, items in now.items() if key in made and key not in before]

    def start_of_batch(self, index: int) -> None:
        self._columns, self._batches = None, self._batches + 1
        if index == 0:  # in a list that is filled anew, an equal number could pass for the one that was marked
            self._marked_lists()

    def end_of_loader(self) -> None:
        """Look now: a hook may clear a list before it gathers what that held."""
        if self._has_repeats:
            self._columns = self._find_columns()

    def end_of_pass(self) -> None:
        self._has_repeats, self._columns, self._batches = False, None, 0
        self._marked_lists()

    def without_repeats(self, data: Any, sizes: Any) -> tuple[Any, Any]:
        """The arguments of ``all_gather_v``, less the rows that are known to come from repeats."""
        column = self._column_of(data) if isinstance(data, _Array) else None
        if column is None:
            return data, sizes
        counts = column.counts
        if sizes is not None:
            try:
                bounds = [0, *accumulate(map(int, sizes))]
            except (TypeError, ValueError):
                bounds = [-1]
            if bounds[-1] != len(counts):  # the collective says what is wrong
                return data, sizes
            segments = [counts[start:end] for start, end in pairwise(bounds)]
            # An empty segment has no row to tell whose it is, but it may stand for an item.
            are_items = list(map(len, segments)) == list(map(_length, column.parts))
            kept = column.part_counts if are_items else [True] * len(segments)
            pairs = zip(segments, kept, strict=True)
            sizes = [int(segment.sum()) for segment, keep in pairs if segment.any() or (keep and not len(segment))]
        data = data.reshape(len(counts), *data.shape[1:])
        return data[torch.from_numpy(counts) if isinstance(data, Tensor) else counts], sizes

    def _column_of(self, data: _Array) -> _Column | None:
        rows = _length(data)
        if self._step is not None:
            size, share = self._step
            if rows == size:
                return _Column([], np.arange(rows) < rows * share)
        else:
            columns = self._find_columns() if self._columns is None else self._columns
            fitting = [column for column in columns if len(column.counts) == rows]
            if known := next((column for column in fitting if column.equals(data)), None):
                return known
            if self._columns is None:
                return None
            if fitting:
                self._warn("takes the rows to be in the order of collection, and leaves out those of repeated samples")
                return fitting[0]
        self._warn("cannot tell which rows come from repeated evaluation samples, so any such rows are in the result")
        return None

    def _warn(self, text: str) -> None:
        if (line := user_line()) not in self._warned:
            self._warned.add(line)
            advice = "To be sure, collect outputs in a list of the module, and gather torch.cat of it unchanged."
            log.warning("On rank %d, all_gather_v at %s %s. %s", get_global_rank(), line, text, advice)

    def _marked_lists(self) -> dict[int, list[Any]]:
        """Also forgets the marks of items that are gone."""
        lists = {id(items): items for items in self._lists()} if self._marks else {}
        for (key, at), mark in list(self._marks.items()):
            if at >= len(items := lists.get(key, ())) or items[at] is not mark.item:
                del self._marks[key, at]
        return {key: lists[key] for key, _ in self._marks}

    def _find_columns(self) -> list[_Column]:
        columns = []
        for key, items in self._marked_lists().items():
            fields = defaultdict(list)
            for at, item in enumerate(items):
                for path, part in _fields(item):
                    fields[path].append((part, self._marks.get((key, at), _Mark())))
            for field in fields.values():
                parts = [part for part, _ in field]
                joined = [np.arange(_length(part)) < _length(part) * mark.share for part, mark in field]
                stacked = [mark.counts for _, mark in field]
                columns += [_Column(parts, rows, stacked) for rows in (np.concatenate(joined), np.array(stacked))]
        return columns

    def _lists(self) -> Iterator[list[Any]]:
        return (held for held in self._containers() if isinstance(held, list))

    def _containers(self) -> Iterator[Any]:
        for owner in self._owners:
            yield from _containers_in(getattr(owner(), "__dict__", {}), depth=3)


def _containers_in(value: Any, depth: int) -> Iterator[list | dict]:
    """A list of lists, one for each loader, is looked into."""
    inner: Iterable[Any] = ()
    if isinstance(value, list):
        yield value
        inner = value if value and isinstance(value[0], list) else ()
    elif isinstance(value, dict):
        yield value
        inner = value.values()
    for item in inner if depth else ():
        yield from _containers_in(item, depth - 1)


def _fields(item: Any, path: tuple = ()) -> Iterator[tuple[tuple, Any]]:
    if isinstance(item, _Array | int | float | np.number):
        yield path, item
    elif isinstance(item, list) and all(isinstance(number, int | float) for number in item):
        yield path, np.array(item)
    elif isinstance(item, Mapping | tuple | list):
        for key, value in item.items() if isinstance(item, Mapping) else enumerate(item):
            yield from _fields(value, (*path, key))


def _length(part: Any) -> int:
    return (getattr(part, "shape", ()) or (1,))[0]


def _unsqueezed(item: Any, like: Any) -> Any:
    """Give back the batch dimension that ``squeeze()`` has taken from one sample, and not from the batch before."""
    if isinstance(item, _Array) and isinstance(like, _Array):
        return item[None] if item.ndim < like.ndim and item.shape == like.shape[1:] else item
    if type(item) is type(like) is dict and item.keys() == like.keys():
        item.update({key: _unsqueezed(value, like[key]) for key, value in item.items()})
    elif type(item) is type(like) is tuple and len(item) == len(like):
        return tuple(map(_unsqueezed, item, like))
    return item

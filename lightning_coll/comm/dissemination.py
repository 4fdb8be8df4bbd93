"""Exchanges among all members of a gloo group in ceil(log2 W) rounds, where gloo's rings take W - 1 hops or twice that.

In round k, each rank passes what it knows to the one 2**k places on, and hears from the one 2**k places back.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from functools import lru_cache

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

_DIRECT_RANKS = 4  # up to this many, one round that reaches every peer is faster than two
_TAG = 1


def timeout_of(process_group: dist.ProcessGroup) -> timedelta:
    """The group's present timeout. torch has no public way to read it."""
    with suppress(AttributeError, IndexError, RuntimeError):
        return process_group._get_backend(process_group._device_types[0]).options._timeout
    return dist.default_pg_timeout


class Dissemination:
    """Every member must make the same calls, with arrays of one size unless stated."""

    def __init__(self, process_group: dist.ProcessGroup) -> None:
        self._group, self._rank, self._size = process_group, process_group.rank(), process_group.size()
        self._doublings = [2**k for k in range((self._size - 1).bit_length())]
        direct = self._size <= _DIRECT_RANKS
        self._rounds = [list(range(1, self._size))] if direct else [[distance] for distance in self._doublings]
        self._buffers = lru_cache(maxsize=8)(_rows)

    def merge(self, own: np.ndarray, merge: np.ufunc) -> np.ndarray:
        """Combine all members' flat arrays by ``merge``, to which it must not matter if one comes twice."""
        known = own.copy()
        self._run(self._merge_rounds(known, merge))
        return known

    def swap(self, outgoing: Tensor, incoming: Tensor) -> None:
        """With the only other member. gloo lets a message be shorter than the room for it."""
        self._run(iter([[self._receive(incoming, 1), self._send(outgoing, 1)]]))

    def gather(self, own: np.ndarray) -> np.ndarray:
        """All members' flat arrays as rows, in rank order."""
        rows = np.empty((self._size, own.size), own.dtype)
        rows[0] = own
        self._run(self._gather_rounds(rows))
        return rows[(self._rank - np.arange(self._size)) % self._size]

    def gather_to_first(self, own: np.ndarray) -> list[np.ndarray]:
        """All members' flat arrays on the first, and nothing on the others. These may differ in size."""
        sizes = self.gather(np.array([own.size]))[1:, 0]
        if self._rank:
            self._run(iter([[self._send(_tensor(own), -self._rank)]]))
            return []
        others = [np.empty(size, own.dtype) for size in sizes]
        self._run(iter([[self._receive(_tensor(array), -rank) for rank, array in enumerate(others, 1)]]))
        return [own, *others]

    def _merge_rounds(self, known: np.ndarray, merge: np.ufunc) -> Iterator[list[dist.Work]]:
        (outgoing, sent), *inboxes = self._buffers(1 + len(self._rounds[0]), known.size, known.dtype)
        for distances in self._rounds:
            outgoing[:] = known
            works = [self._receive(tensor, distance) for (_, tensor), distance in zip(inboxes, distances, strict=True)]
            yield works + [self._send(sent, distance) for distance in distances]
            for incoming, _ in inboxes:
                merge(known, incoming, out=known)

    def _gather_rounds(self, rows: np.ndarray) -> Iterator[list[dist.Work]]:
        """Row ``i`` is that of the rank ``i`` places back."""
        for distance in self._doublings:
            count = min(distance, self._size - distance)
            incoming, outgoing = _tensor(rows[distance : distance + count]), _tensor(rows[:count])
            yield [self._receive(incoming, distance), self._send(outgoing, distance)]

    def _receive(self, tensor: Tensor, distance: int) -> dist.Work:
        return self._group.recv([tensor], (self._rank - distance) % self._size, _TAG)

    def _send(self, tensor: Tensor, distance: int) -> dist.Work:
        return self._group.send([tensor], (self._rank + distance) % self._size, _TAG)

    def _run(self, rounds: Iterator[list[dist.Work]]) -> None:
        pending: deque[dist.Work] = deque()
        try:
            self._finish(rounds, pending)
        except RuntimeError:  # the backend's
            raise
        except BaseException:  # a signal handler's. The others have seen this rank join, and need its later rounds.
            with suppress(RuntimeError):
                self._finish(rounds, pending)
            raise

    def _finish(self, rounds: Iterator[list[dist.Work]], pending: deque[dist.Work]) -> None:
        timeout = timeout_of(self._group)  # left alone, a send or receive keeps the one that the group was made with
        while True:
            while pending:
                pending.popleft().wait(timeout)
            pending.extend(next(rounds, ()))
            if not pending:
                return


def _rows(count: int, length: int, dtype: np.dtype) -> list[tuple[np.ndarray, Tensor]]:
    return [(row, _tensor(row)) for row in np.zeros((count, length), dtype)]


def _tensor(array: np.ndarray) -> Tensor:
    with torch.inference_mode(False):  # gloo's own thread may not write to an inference tensor
        return torch.from_numpy(array)

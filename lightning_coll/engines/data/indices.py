"""The sampler that we put into a loader: it starts anywhere in an epoch and seeds whoever loads each batch."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, get_worker_info

from lightning_coll.engines.data.streams import seed_all

Key = tuple[int, str, int, int]
"""The arguments of ``seed_all``."""
Seeding = Callable[[], None]
"""A picklable call that seeds the process it runs in."""
Draw = Callable[[int], Iterator[tuple[Seeding, Any]]]
"""Given how many batches are done, yields the seeding and the index of each further one."""

_turns: dict[str, tuple[int, int]] = {}
"""In a loader worker: for each stream, the pass that it serves and the index that it last used."""


class Indices:
    """Stands in for a loader's sampler, whose attributes stay within reach."""

    def __init__(self, inner: Any, source: Any) -> None:
        vars(self).update(_inner=inner, _source=source)

    def __iter__(self) -> Iterator[Any]:
        return self._source.indices()

    def __len__(self) -> int:
        length = self._source.length()
        if length is None:
            raise TypeError(f"{type(self._inner).__name__} has no length")
        return length

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("state_dict", "load_state_dict"):  # the position is ours to keep
            raise AttributeError(name)
        return getattr(self._inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._inner, name, value)


class RankSamples(Indices):
    """``loader.sampler`` beside our batch sampler. Code written for ``ddp`` takes it for this rank's samples."""

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(self._source.indices())

    def __len__(self) -> int:
        return self._source.samples()

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self._inner, "set_epoch"):
            self._inner.set_epoch(epoch)


class Cursor:
    """One pass of `Indices`. torchdata saves and restores it along with the workers' state."""

    def __init__(self, draw: Draw, done: int, in_workers: bool) -> None:
        self._draw = draw
        self._done = done
        self._in_workers = in_workers
        self._samples = 0
        self._pairs: Iterator[tuple[Seeding, Any]] | None = None

    def __iter__(self) -> "Cursor":
        return self

    def __next__(self) -> Any:
        if self._pairs is None:
            self._pairs = self._draw(self._done)
        seeding, index = next(self._pairs)
        self._done += 1
        self._samples += len(index) if isinstance(index, list) else 1
        return _Task(seeding, index) if self._in_workers else _seeded(seeding, index)

    def state_dict(self) -> dict[str, int]:
        return {"done": self._done, "samples_yielded": self._samples}  # the second lets ddp resume from the file

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._done = state.get("done", self._done)
        self._samples = state.get("samples_yielded", 0)


def seed_in_turn(key: Key, stride: int, pass_number: int, less: int) -> None:
    """Seed a worker of an iterable dataset by how many batches it has made since its first, whose key counts.

    Once a worker has run dry, timing decides which of the later keys reach the others.
    """
    seed, stream, epoch, index = key
    served, previous = _turns.get(stream, (None, 0))
    if served == pass_number:
        index, less = previous + stride, 0
    _turns[stream] = pass_number, index
    seed_all(seed, stream, epoch, index - less)


def iterate_seeded(loader: DataLoader, key: Key) -> Iterator[Any]:
    """``iter(loader)``, with each worker seeded before it calls the dataset's ``__iter__``, which precedes any task."""
    given, running = loader.worker_init_fn, loader._iterator
    loader.worker_init_fn = partial(_start_worker, given, key)
    if running is not None:
        # Persistent workers get this value in the message that restarts them. It arrives as the None that it replaces.
        running._shared_seed = _Task(partial(_seed_worker, key), None)
    try:
        return iter(loader)
    finally:
        loader.worker_init_fn = given


def _start_worker(given: Callable[[int], None] | None, key: Key, worker: int) -> None:
    if given is not None:
        given(worker)
    _seed_worker(key)


def _seed_worker(key: Key) -> None:
    seed, stream, epoch, index = key
    if (worker := get_worker_info()) is not None:
        seed_all(seed, f"{stream} in worker {worker.id}", epoch, index)


class _Task(list):
    """An index on its way to a worker, which unpickles it right before loading and is seeded by doing so.

    The dataset therefore needs no wrapper.
    """

    def __init__(self, seeding: Seeding, index: Any) -> None:
        super().__init__(index if isinstance(index, list | tuple) else ())  # for subclasses that look at it first
        self._arguments = seeding, index

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _seeded, self._arguments


def _seeded(seeding: Seeding, index: Any) -> Any:
    seeding()
    return index

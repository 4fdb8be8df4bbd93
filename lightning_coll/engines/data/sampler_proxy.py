"""The sampler that we put into a loader: it starts anywhere in an epoch and seeds whoever loads each batch."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

Seeding = Callable[[], None]
"""A picklable call that seeds the process it runs in."""
Draw = Callable[[int], Iterator[tuple[Seeding | None, Any]]]
"""Given how many batches are done, yields the seeding and the index of each further one."""


class SamplerProxy:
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
        # torchdata would restore the sampler's place, which is ours to keep.
        if name.startswith("_") or (name in ("state_dict", "load_state_dict") and self._source.torchdata):
            raise AttributeError(name)
        return getattr(self._inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._inner, name, value)


class RankSampler(SamplerProxy):
    """``loader.sampler`` beside our batch sampler. Code written for ``ddp`` takes it for this rank's samples."""

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(self._source.indices())

    def __len__(self) -> int:
        return self._source.samples()

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self._inner, "set_epoch"):
            self._inner.set_epoch(epoch)


class SamplerIterator:
    """One pass of `SamplerProxy`. torchdata saves and restores it along with the workers' state."""

    def __init__(self, draw: Draw, done: int, in_workers: bool) -> None:
        self._draw = draw
        self._done = done
        self._in_workers = in_workers
        self._samples = 0
        self._pairs: Iterator[tuple[Seeding | None, Any]] | None = None

    def __iter__(self) -> "SamplerIterator":
        return self

    def __next__(self) -> Any:
        if self._pairs is None:
            self._pairs = self._draw(self._done)
        seeding, index = next(self._pairs)
        self._done += 1
        self._samples += len(index) if isinstance(index, list) else 1
        if not self._in_workers:
            return _seeded(seeding, index)
        # The worker unpickles it right before loading and is seeded by doing so: the dataset needs no wrapper.
        return OnArrival(_seeded, (seeding, index), index if isinstance(index, list | tuple) else ())

    def state_dict(self) -> dict[str, int]:
        return {"done": self._done, "samples_yielded": self._samples}  # the second lets ddp resume from the file

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._done = state.get("done", self._done)
        self._samples = state.get("samples_yielded", 0)


class OnArrival(list):
    """Unpickles as ``function(*arguments)``. Until then it holds ``items``, for subclasses that look at an index."""

    def __init__(self, function: Callable[..., Any], arguments: tuple, items: Iterable[Any] = ()) -> None:
        super().__init__(items)
        self._call = function, arguments

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._call


def _seeded(seeding: Seeding | None, index: Any) -> Any:
    if seeding is not None:
        seeding()
    return index

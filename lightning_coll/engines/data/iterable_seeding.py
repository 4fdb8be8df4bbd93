"""The random draws of one pass over an iterable, in the process that makes its batches.

An iterable may shuffle at any time and take its share afterwards, which works only while all ranks and workers draw
alike. Their batches end at different samples, so its stream must then go on unbroken, as it does under ``ddp``.
"""

import enum
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from lightning_coll.engines.data.generators import GLOBAL, set_state
from lightning_coll.engines.data.sampler_proxy import OnArrival
from lightning_coll.engines.data.streams import Key, Seeds, global_states, keys, peek_seeds, seed_all, seeded_since

_REACH = 2**22
_KEY = "lightning_coll"


class Reseed(enum.Enum):
    EACH_BATCH = enum.auto()
    UNLESS_SELF_SEEDED = enum.auto()
    """Each batch, unless the iterable seeds a generator itself by the end of its first."""
    FIRST_BATCH = enum.auto()
    """Only the opening and the first batch are seeded."""
    FROM_INIT = enum.auto()
    """Only the opening is seeded, from what ``worker_init_fn`` has left in the generators."""


class PassSeeder:
    def __init__(self, reseed: Reseed, opening: Key | None) -> None:
        self.reseed, self.opening, self.unbroken = reseed, opening, reseed is Reseed.FROM_INIT
        self.saved: list[Any] | None = None
        """The generators' states in the run that is being resumed, if its stream was unbroken."""
        self._last, self._batches = opening, 0
        if opening is not None:
            seed_all(*opening)

    def before_batch(self, key: Key) -> None:
        self.goes_on()
        self._batches += 1
        if self.saved is not None:
            for generator, state in zip(GLOBAL.values(), self.saved, strict=True):
                set_state(generator, state)
            self.saved, self.unbroken = None, True
        if self._batches == 1 and not self.unbroken and self.reseed is not Reseed.EACH_BATCH and self._last is not None:
            self.unbroken = seeded_since(*self._last, _REACH)
        if not self.unbroken:
            seed_all(*key)
            self._last = key

    @property
    def has_begun(self) -> bool:
        return self._batches > 0

    def goes_on(self) -> bool:
        """Whether the next batch goes on with the generators as they are now."""
        if self.unbroken or self.reseed is Reseed.EACH_BATCH or self._batches != 1 or self._last is None:
            return self.unbroken
        self.unbroken, self._last = self.reseed is Reseed.FIRST_BATCH or seeded_since(*self._last, _REACH), None
        return self.unbroken


class _Worker:
    """What a loader's worker knows. Each process serves one loader."""

    init_seeds: Seeds = (0, 0, 0)
    stream = PassSeeder(Reseed.EACH_BATCH, None)
    served, index = -1, 0


def seed_in_turn(key: Key, first_key: Key, stride: int, pass_number: int) -> None:
    """Seed a worker by how many batches it has made since its first, whose keys count.

    Once a worker has run dry, timing decides which of the later keys reach the others.
    """
    first = _Worker.served != pass_number
    if first and _Worker.stream.has_begun:  # torchdata restarts workers that it has just restored to a pass's end
        _Worker.stream = PassSeeder(_Worker.stream.reseed, _Worker.stream.opening)
    _Worker.served, _Worker.index = pass_number, key[3] if first else _Worker.index + stride
    _Worker.stream.before_batch(first_key if first else (*key[:3], _Worker.index))


@contextmanager
def workers_seeded(loader: DataLoader, key: Key, reseed: Reseed = Reseed.EACH_BATCH) -> Iterator[None]:
    """Workers that start or restart within the block are seeded before they call the dataset's ``__iter__``."""
    given, running = loader.worker_init_fn, loader._iterator
    loader.worker_init_fn = partial(_start_worker, given, key, reseed)
    if running is not None:
        # Persistent workers get this value in the message that restarts them. It arrives as the None that it replaces.
        running._shared_seed = OnArrival(_open_in_worker, (key, reseed))
    try:
        yield
    finally:
        loader.worker_init_fn = given


@contextmanager
def persistent_workers_seeded(loader: DataLoader, key: Key) -> Iterator[None]:
    """For a loader that we do not read ourselves: its pass draws the same whether its workers are new or not."""
    with opening_without_a_draw(loader, key), workers_seeded(loader, key):
        yield


@contextmanager
def opening_without_a_draw(loader: DataLoader, key: Key) -> Iterator[None]:
    """A ``DataLoader`` takes a seed for its workers from the global generator, unless it has one of its own."""
    given = loader.generator
    if given is None:
        loader.generator = torch.Generator().manual_seed(keys(0, repr(key), 0)[0])
    try:
        yield
    finally:
        loader.generator = given


def has_persistent_workers(loader: object) -> bool:
    """Iterable datasets are left out: they may count on how their workers were seeded."""
    return (
        isinstance(loader, DataLoader)
        and getattr(loader, "persistent_workers", False)
        and not isinstance(loader.dataset, torch.utils.data.IterableDataset)
    )


def _start_worker(given: Callable[[int], None] | None, key: Key, reseed: Reseed, worker: int) -> None:
    if given is not None:
        given(worker)
    _Worker.init_seeds = peek_seeds()
    _open_in_worker(key, reseed)
    if (
        reseed is not Reseed.EACH_BATCH
        and (info := get_worker_info()) is not None
        and hasattr(info.dataset, "load_state_dict")
    ):
        _save_stream_with(info.dataset)


def _save_stream_with(dataset: Any) -> None:
    """torchdata asks a worker's copy of the dataset for its state after each batch."""
    save, load = dataset.state_dict, dataset.load_state_dict

    def state_dict() -> Any:
        state, stream = save(), _Worker.stream
        states = stream.saved or (global_states() if stream.has_begun and stream.goes_on() else None)
        return {**state, _KEY: states} if states and isinstance(state, dict) else state

    def load_state_dict(state: Any) -> None:
        _Worker.stream.saved = state.get(_KEY) if isinstance(state, dict) else None
        load(without_streams(state))

    vars(dataset).update(state_dict=state_dict, load_state_dict=load_state_dict)


def without_streams(state: Any) -> Any:
    """A loader's or a dataset's state, as it was before we added the workers' random streams."""
    if type(state) is not dict:
        return state
    return {name: without_streams(value) for name, value in state.items() if name != _KEY}


def _open_in_worker(key: Key, reseed: Reseed) -> None:
    seed, stream, epoch, index = key
    if (worker := get_worker_info()) is None:
        return
    if reseed is Reseed.FROM_INIT:
        _Worker.stream = PassSeeder(reseed, (_Worker.init_seeds, stream, epoch, index))
    else:
        _Worker.stream = PassSeeder(reseed, (seed, f"{stream} in worker {worker.id}", epoch, index))

"""Samplers, datasets and loaders that keep more than the strategy is told of go on exactly."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from tests.data.epochs import check_places, read_epochs
from tests.data.kit import Model, Samples, Validated, check_resumes, rank, shuffled
from tests.harness import run_ranks

DATA = list(range(12))


def in_a_child(function):
    """The sources seed the global generators and fork workers."""
    return run_ranks(function, 1)[0]


class Consumed:
    """As Megatron's: begins after the samples that it is told of. As NeMo's, its length may be that of the rest."""

    def __init__(self, rest=False, name="consumed_samples"):
        self.rest, self.name, self.total = rest, name, 12
        setattr(self, name, 0)

    def __len__(self):
        return (self.total - self.rest * getattr(self, self.name)) // 2

    def __iter__(self):
        return ([first, first + 1] for first in range(getattr(self, self.name), self.total, 2))


class SelfCounting:
    """As Megatron's random sampler: the count that it keeps gives the epoch and the place."""

    consumed_samples = 0

    def __len__(self):
        return 6

    def __iter__(self):
        epoch, place = divmod(self.consumed_samples, 12)
        numbers = random.Random(epoch).sample(DATA, 12)
        for first in range(place, 12, 2):
            self.consumed_samples += 2
            yield numbers[first : first + 2]


class FaultTolerant:
    def __init__(self):
        self.epoch, self.counter, self.restarting = 0, 0, False

    def set_epoch(self, epoch):
        self.epoch = epoch

    def load_state_dict(self, state):
        self.counter, self.restarting = state["counter"], True

    def __len__(self):
        return 6

    def __iter__(self):
        self.counter, self.restarting = self.counter * self.restarting, False
        numbers = random.Random(self.epoch).sample(DATA, 12)
        for first in range(self.counter, 12, 2):
            self.counter += 2
            yield numbers[first : first + 2]
        self.counter = 0


def tell(name, count):
    return lambda loader, epoch, done: setattr(loader.batch_sampler, name, count(epoch, done))


REPOSITIONED = {
    "whole length": (Consumed, tell("consumed_samples", lambda _, done: 2 * done)),
    "length of the rest": (lambda: Consumed(rest=True), tell("consumed_samples", lambda _, done: 2 * done)),
    "ahead by what workers took": (Consumed, tell("consumed_samples", lambda _, done: done and 2 * done + 2)),
    "self-counting": (SelfCounting, tell("consumed_samples", lambda epoch, done: 12 * epoch + 2 * done)),
    "load_state_dict": (
        FaultTolerant,
        lambda loader, _, done: loader.batch_sampler.load_state_dict({"counter": 2 * done}),
    ),
}


@pytest.mark.parametrize("shard", [True, False])
def test_a_sampler_that_the_user_repositions_is_not_skipped_twice(shard):
    def run():
        for make_sampler, reposition in REPOSITIONED.values():
            for how in (reposition, None):
                check_places(lambda make=make_sampler: DataLoader(DATA, batch_sampler=make()), None, how, shard=shard)
        for rest in (False, True):  # a name that tells nothing
            make = lambda rest=rest: DataLoader(DATA, batch_sampler=Consumed(rest, "n"))  # noqa: E731
            check_places(make, None, tell("n", lambda _, done: 2 * done), shard=shard, epochs=1)
        for memory in (None, {"values": {}}):  # format 1, and another strategy's file
            tell("consumed_samples", lambda *_: 8)(loader := DataLoader(DATA, batch_sampler=Consumed()), 0, 4)
            rest, _ = read_epochs(loader, 1, start=((0, 4), ([None], [memory], None)), shard=shard)
            assert rest == [[[8, 9], [10, 11]]]

    in_a_child(run)


def test_a_setting_that_was_changed_for_the_resumed_run_holds():
    def run():
        _, places = read_epochs(DataLoader(range(16), batch_sampler=Consumed()), 1)
        sampler = Consumed()
        sampler.consumed_samples, sampler.total = 8, 16
        return read_epochs(DataLoader(range(16), batch_sampler=sampler), 1, start=((0, 4), places[0, 4]))[0]

    assert in_a_child(run) == [[[8, 9], [10, 11], [12, 13], [14, 15]]]


class Cursor:
    """Never ends, and goes on in each epoch from where it was."""

    def __init__(self):
        self.place = 0

    def __iter__(self):
        while True:
            self.place += 1
            yield self.place % 11


class SizedCursor(Cursor):
    def __len__(self):
        return 4

    def set_epoch(self, epoch):
        pass


class Slices:
    def __init__(self):
        self.stream = (number for _ in itertools.count() for number in random.sample(DATA, 12))

    def __len__(self):
        return 5

    def __iter__(self):
        return itertools.islice(self.stream, 5)


class Dealing(IterableDataset):
    """Shuffles in place with a generator of its own, and counts its passes."""

    def __init__(self):
        self.files, self.generator, self.passes = DATA[:4], np.random.default_rng(0), 0

    def __iter__(self):
        self.generator.shuffle(self.files)
        for file in self.files:
            yield file + self.generator.random() + 100 * self.passes
        self.passes += 1


class Shards(IterableDataset):
    """Its counters are of no use without the shard that it has loaded."""

    def __init__(self):
        self.number, self.place, self.shard = 0, 0, np.arange(3)

    def __iter__(self):
        while True:
            if self.place == 3:
                self.number += 1
                self.place, self.shard = 0, np.arange(3) + 10 * self.number
            self.place += 1
            yield self.shard[self.place - 1]


class Repeating(DataLoader):
    """As YOLO's: one iterator for all epochs."""

    def __init__(self):
        super().__init__(Samples(7), sampler=Cursor())
        self.iterator = super().__iter__()

    def __len__(self):
        return 2

    def __iter__(self):
        return (next(self.iterator) for _ in range(2))


class Offset:
    """Holds on to a loaded place until its pass ends."""

    def __init__(self):
        self.offset = self.given = 0

    def __len__(self):
        return 3

    def __iter__(self):
        for number in range(self.offset + 1, 4):
            self.given = number
            yield number
        self.offset = 0

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.offset = state["given"]


class SizedStream(SizedCursor):
    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Placed(IterableDataset):
    start = 0

    def __iter__(self):
        worker = get_worker_info()
        numbers = range(self.start, 4) if worker is None else range(self.start + worker.id, 4, worker.num_workers)
        return (number + torch.rand(1).item() for number in numbers)


class Streaming(DataLoader):
    """As litdata's: it opens at its first batch, and a loaded place holds until a pass has ended."""

    given, restore = 0, False

    def __len__(self):
        return 4

    def __iter__(self):
        self.dataset.start = self.given = self.given * self.restore
        for batch in super().__iter__():
            self.given += 1
            yield batch
        self.restore = False

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given, self.restore = state["given"], state["given"] < 4


CARRYING = {
    "streaming": (lambda: Streaming(Placed()), {"limit": 3}),
    "streaming in workers": (lambda: Streaming(Placed(), num_workers=2), {"at": [(0, 1)], "epochs": 2}),
    "sampler without a length": (lambda: DataLoader(DATA, sampler=Cursor()), {"limit": 3}),
    "endless sampler": (lambda: DataLoader(DATA, sampler=SizedCursor()), {}),
    "sampler cut short": (lambda: DataLoader(DATA, sampler=Slices()), {"limit": 3, "shard": False}),
    "dealt slices": (lambda: DataLoader(DATA, sampler=Slices()), {}),
    "slices of a stream": (Slices, {}),
    "loader with a cursor": (SizedCursor, {}),
    "one iterator": (Repeating, {}),
    "shuffled in place": (lambda: DataLoader(Dealing()), {}),
    "shards": (lambda: DataLoader(Shards()), {"limit": 4}),
    "offset": (Offset, {}),
    "stateful slices": (SizedStream, {}),
}


@pytest.mark.parametrize("kind", CARRYING)
def test_what_one_epoch_leaves_for_the_next_comes_back(kind):
    make_loader, options = CARRYING[kind]
    whole = in_a_child(lambda: check_places(make_loader, **options))
    if kind == "endless sampler":  # none of it is lost between epochs
        assert [number for epoch in whole for (number,) in epoch] == [*range(1, 11), 0, 1]


class Prefetcher:
    """Each pass starts afresh, whatever it leaves behind."""

    def __init__(self):
        self.loader, self.seconds = DataLoader(Samples(3)), 0.0

    def __iter__(self):
        self.batches = iter(self.loader)
        for batch in self.batches:
            self.seconds += 0.1
            yield batch


def test_earlier_epochs_are_not_loaded_without_need():
    def run():
        _, places = read_epochs(Prefetcher())
        read_epochs(loader := Prefetcher(), start=((2, 1), places[2, 1]))
        return loader.loader.dataset.loaded

    assert in_a_child(run) == [0, 1, 2]


def test_what_a_hook_changed_within_the_epoch_is_not_undone():
    def run():
        def grow(epoch, done):
            dataset.passes += done == 1

        whole, places = read_epochs(DataLoader(dataset := Dealing()), 2, between=grow)
        loader = DataLoader(dataset := Dealing())
        assert read_epochs(loader, 2, start=((0, 2), places[0, 2]), between=grow)[0][1] == whole[1]

    in_a_child(run)


class Augmented(Dataset):
    def __init__(self):
        self.transforms = [{"noise": np.random.default_rng(0)}, random.Random(0)]

    def __len__(self):
        return 7

    def __getitem__(self, index):
        return index + self.transforms[0]["noise"].random() + self.transforms[1].random()


def make_generators(worker):
    get_worker_info().dataset.transforms[0]["noise"] = np.random.default_rng([worker, torch.initial_seed()])


@pytest.mark.parametrize(
    "options",
    [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True, "worker_init_fn": make_generators}],
)
def test_a_datasets_private_generators_go_on(options):
    at = [(0, 1), (1, 0), (1, 3)] if options else None
    in_a_child(lambda: check_places(lambda: DataLoader(Augmented(), shuffle=True, **options), at, epochs=2, limit=5))


class Restoring(Model):
    """Moves its sampler by its own count, which is ahead of the last optimizer step."""

    consumed = 0

    def train_dataloader(self):
        sampler = Consumed(rest=True)
        sampler.consumed_samples = self.consumed
        return DataLoader(Samples(12), batch_sampler=sampler, num_workers=1 - rank())

    def on_save_checkpoint(self, checkpoint):
        checkpoint["consumed"] = 2 * len(self.trace)

    def on_load_checkpoint(self, checkpoint):
        self.consumed = checkpoint["consumed"]


def test_a_fit_goes_on_exactly_with_a_repositioned_sampler():
    def run():
        check_resumes("run", Restoring, pick=slice(2, 3), accumulate_grad_batches=2, use_distributed_sampler=False)

    run_ranks(run, 2)


class Wrapper:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        yield from self.loader


def test_persistent_workers_of_wrapped_and_validation_loaders():
    persistent = {"num_workers": 1, "persistent_workers": True}

    class Persistent(Validated):
        def val_dataloader(self):
            return DataLoader(Samples(2), **persistent)

    def run():
        check_places(lambda: Wrapper(shuffled(4, **persistent)), [(1, 1)], epochs=2)
        check_resumes("run", lambda: Persistent(lambda: shuffled(2)), pick=slice(1, 2), num_sanity_val_steps=1)

    in_a_child(run)

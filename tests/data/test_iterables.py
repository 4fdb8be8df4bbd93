"""An iterable that shuffles and then takes its share gives each sample once, as it does under ``ddp``."""

import copy
import random

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.data.epochs import check_places, read_epochs
from tests.data.kit import Model, SaveAt, Stream, fit, rank, sample
from tests.harness import make_trainer, run_ranks

COUNT = 24


def buffered():
    buffer = []
    for number in range(COUNT):
        buffer.append(number)
        if len(buffer) > 5:
            yield buffer.pop(random.randrange(len(buffer)))
    yield from np.random.permutation(buffer).tolist()


def file_by_file():
    for first in range(0, COUNT, 5):
        yield from (first + torch.randperm(min(5, COUNT - first))).tolist()


def as_it_opens():
    return iter(torch.randperm(COUNT).tolist())


def seeding_itself():
    random.seed(1)
    np.random.seed(1)
    return buffered()


class Sharded(IterableDataset):
    def __init__(self, shuffle, rank):
        self.shuffle, self.rank = shuffle, rank

    def __iter__(self):
        worker = get_worker_info()
        own, count = (self.rank, 2) if worker is None else (2 * worker.id + self.rank, 2 * worker.num_workers)
        return (number for place, number in enumerate(self.shuffle()) if place % count == own)


def seed_workers_alike(worker):
    pl.seed_everything((torch.initial_seed() - worker) % 2**32, verbose=False)


PERSISTENT = {"num_workers": 1, "persistent_workers": True}
CASES = {
    "buffer": (buffered, {}),
    "files": (file_by_file, {}),
    "opening": (as_it_opens, PERSISTENT),
    "buffer in a worker": (buffered, PERSISTENT),
    "idle worker_init_fn": (buffered, {**PERSISTENT, "worker_init_fn": lambda _: None}),
    "workers seeded alike": (buffered, {"num_workers": 2, "worker_init_fn": seed_workers_alike}),
    "seeding itself": (seeding_itself, {"num_workers": 2}),
}


@pytest.mark.parametrize("case", CASES)
def test_each_sample_comes_once_and_the_epoch_resumes(case):
    shuffle, options = CASES[case]

    def run():
        return [
            check_places(lambda: DataLoader(Sharded(shuffle, 0), 3, **options), [(1, 2)], epochs=2, world=2),
            read_epochs(DataLoader(Sharded(shuffle, 1), 3, **options), epochs=2, rank=1, world=2)[0],
        ]

    ((first, second),) = run_ranks(run, 1)
    for mine, theirs in zip(first, second, strict=True):
        assert sorted(number for batch in mine + theirs for number in batch) == list(range(COUNT))
    assert first[0] != first[1] or shuffle is seeding_itself


class Buffered(IterableDataset):
    """Saves its buffer and its place, but not the global generator from which it draws."""

    def __init__(self, rank):
        self.rank, self.state = rank, {"buffer": [], "read": 0, "given": 0}

    def __iter__(self):
        state = self.state
        while state["given"] < COUNT:
            while len(state["buffer"]) < 5 and state["read"] < COUNT:
                state["buffer"].append(state["read"])
                state["read"] += 1
            number, state["given"] = state["buffer"].pop(random.randrange(len(state["buffer"]))), state["given"] + 1
            if state["given"] % 2 == self.rank:
                yield number
        state.update(read=0, given=0)

    def state_dict(self):
        return copy.deepcopy(self.state)

    def load_state_dict(self, state):
        assert state.keys() == self.state.keys()
        self.state = state


@pytest.mark.parametrize("options", [{}, PERSISTENT])
def test_so_it_is_with_a_dataset_that_saves_its_place(options):
    def run():
        at = [(0, 1), (1, 0), (1, 2)]
        first = check_places(lambda: StatefulDataLoader(Buffered(0), 3, **options), at, epochs=2, world=2)
        return first, read_epochs(StatefulDataLoader(Buffered(1), 3, **options), epochs=2, rank=1, world=2)[0]

    ((first, second),) = run_ranks(run, 1)
    for mine, theirs in zip(first, second, strict=True):
        assert sorted(number for batch in mine + theirs for number in batch) == list(range(COUNT))


class Sampling(IterableDataset):
    """Takes no share, and counts on the ranks' draws to differ."""

    def __iter__(self):
        return (sample(random.randrange(10**6)) for _ in range(4))


def test_only_ranks_that_take_shares_draw_alike():
    def run():
        def numbers(loader):
            pl.seed_everything(3)
            make_trainer(max_epochs=1).fit(model := Model(lambda: loader))
            return [number for _, batch in model.trace for number in batch]

        generator = ((torch.tensor([number]), torch.ones(1, 3)) for number in Sharded(buffered, rank()))
        return numbers(generator), *(numbers(DataLoader(Sampling(), num_workers=count)) for count in (0, 1))

    (shared0, *sampled0), (shared1, *sampled1) = run_ranks(run, 2)
    assert sorted(shared0 + shared1) == list(range(COUNT))
    assert all(not set(mine[1:]) & set(theirs) for mine, theirs in zip(sampled0, sampled1, strict=True))


def test_a_run_of_format_1_goes_on_with_draws_of_its_own_in_each_batch():
    class Noting(Model):
        def training_step(self, batch):
            self.noise = (batch[1] - torch.sin(torch.arange(3.0) * batch[0] + 1)).round(decimals=3).tolist()
            return super().training_step(batch)

    def run():
        fit(now := Noting(lambda: DataLoader(Stream(3))), max_epochs=1, callbacks=[saver := SaveAt("run")])
        checkpoint = torch.load(next(iter(saver.saved)))
        record = checkpoint["lightning_coll"]["resume"]
        for entries in (record, *record["ranks"]):
            for name in ("by_batch", "alike", "planned", "memories"):
                entries.pop(name, None)
        torch.save(checkpoint, f"{rank()}.ckpt")
        torch.distributed.barrier()
        fit(then := Noting(lambda: DataLoader(Stream(3))), "0.ckpt", max_epochs=1)
        return now.noise, then.noise

    (now0, then0), (now1, then1) = run_ranks(run, 2)
    assert now0 == now1 and then0 != then1

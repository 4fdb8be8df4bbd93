"""Exact resume for each kind of loader, and what a resume does on another world size or from a stock file."""

import itertools
import random
import shutil

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader, DistributedSampler, Sampler, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.data.kit import (
    Buckets,
    Model,
    Samples,
    SaveAt,
    Stream,
    Validated,
    check_resumes,
    fit,
    logged,
    rank,
    sample,
    shuffled,
    sweep,
    with_text,
    world,
)
from tests.harness import run_ranks


class Counting(Sampler):
    """Knows the epoch only by counting its own passes."""

    passes = 0

    def __len__(self):
        return 8

    def __iter__(self):
        self.passes += 1
        return iter([(number + 3 * self.passes) % 8 for number in range(8)])


class Remembering(Stream):
    """Saves its place, and each pass has new samples. It fails if it is asked for one that it has given."""

    place = passes = 0

    def __iter__(self):
        numbers = self.numbers()
        while self.place < len(numbers):
            self.place += 1
            yield sample(numbers[self.place - 1] + 20 * self.passes)
        self.place, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"place": self.place, "passes": self.passes}

    def load_state_dict(self, state):
        vars(self).update(state)


class Shuffling(Stream):
    def numbers(self):
        numbers = super().numbers()
        return random.sample(numbers, len(numbers))


class OwnLoader:
    """No DataLoader at all. It goes on where it was when an epoch is cut short."""

    def __init__(self):
        self.place = 100 * rank()

    def __iter__(self):
        while True:
            self.place += 1
            yield torch.tensor([self.place]), sample(self.place)[1][None]

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def generator():
    return ((torch.tensor([number]), sample(number)[1][None]) for number in itertools.count(100 * rank()))


WORKERS = {"num_workers": 2}
PERSISTENT = {"num_workers": 2, "persistent_workers": True}
LOADERS = {
    "workers": lambda: shuffled(12, **WORKERS),
    "persistent workers": lambda: shuffled(12, generator=torch.Generator().manual_seed(1), **PERSISTENT),
    "weighted": lambda: DataLoader(Samples(12), 2, sampler=WeightedRandomSampler(torch.arange(12.0), 12)),
    "buckets": lambda: DataLoader(Samples(12), batch_sampler=Buckets(12)),
    "counting": lambda: DataLoader(Samples(8), sampler=Counting()),
    "own sharding": lambda: DataLoader(Samples(12), 2, sampler=DistributedSampler(range(12), world(), rank())),
    "cycled": lambda: {"long": shuffled(12), "short": shuffled(3, 1), "stream": DataLoader(Stream(2))},
    "stream": lambda: DataLoader(Stream(5, 3)),
    "stream in workers": lambda: DataLoader(Shuffling(7), **PERSISTENT),
    "stateful map": lambda: StatefulDataLoader(Samples(12), 2, shuffle=True),
    "stateful stream": lambda: StatefulDataLoader(Remembering(3)),
    "stateful stream in workers": lambda: StatefulDataLoader(Remembering(4), **PERSISTENT),
    "own loader": OwnLoader,
    "generator": generator,
}
FAST_FORWARDED = {"cycled", "stream", "stream in workers", "generator"}
SLOW = {"workers", "weighted", "counting", "stream in workers", "stateful stream in workers"}


@pytest.mark.parametrize("kind", sweep(LOADERS, slow=SLOW))
def test_each_kind_of_loader(kind):
    def run():
        options = {"limit_train_batches": 3} if kind in ("own loader", "generator") else {}
        pick = slice(2, None, 3 if kind.startswith("stream") else 2) if "workers" in kind else slice(1, 5)
        with logged() as lines:
            check_resumes("run", lambda: Model(LOADERS[kind]), pick=pick, accumulate_grad_batches=2, **options)
        assert bool(with_text(lines, "Fast-forwarding")) == (kind in FAST_FORWARDED)

    run_ranks(run, 2)


def test_a_stateful_loader_between_epochs():
    def run():
        for kind in ("stateful stream", "stateful stream in workers"):
            hooks = ["on_train_epoch_end", "on_train_epoch_start"]
            check_resumes("run", lambda kind=kind: Model(LOADERS[kind]), hooks, pick=slice(3))

    run_ranks(run, 1)


def numbers_of(traces, epoch):
    return sorted(number for trace in traces for when, batch in trace if when == epoch for number in batch)


def test_on_another_world_size_the_epoch_goes_on_with_the_samples_not_yet_seen():
    def run(path, batch_size, window, batches):
        model, saver = Model(lambda: shuffled(42, batch_size)), SaveAt(f"{world()}")
        trainer = fit(model, path, accumulate_grad_batches=window, callbacks=[saver])
        if batches:
            if rank() == 0:
                shutil.copy(list(saver.saved)[batches - 1], "next.ckpt")
            return model.trace[:batches]
        assert trainer.lr_scheduler_configs[1].scheduler.last_epoch == 2
        return model.trace

    traces = run_ranks(run, 2, None, 2, 1, 2)  # 8 samples
    traces += run_ranks(run, 3, "next.ckpt", 1, 2, 4)  # 12 more
    traces += run_ranks(run, 1, "next.ckpt", 3, 4, 0)
    assert numbers_of(traces, 0) == numbers_of(traces, 1) == list(range(42))


def test_an_epoch_with_too_little_left_for_the_new_world_size_ends_in_good_order():
    def run(path):
        model = Validated(lambda: shuffled(3, 1, drop_last=True))
        trainer = fit(model, path, callbacks=[SaveAt(f"{world()}")])
        return len(model.trace), model.validations, trainer.lr_scheduler_configs[1].scheduler.last_epoch

    assert run_ranks(run, 1, None) == [(6, 2, 2)]
    for batches in (2, 3):
        assert run_ranks(run, 2, f"1-on_train_batch_end-{batches - 1}.ckpt") == [(1, 2, 2)] * 2


def test_self_sharded_data_on_another_world_size_is_fast_forwarded_with_a_warning():
    def run(path):
        model = Model(lambda: StatefulDataLoader(Remembering(6)))
        with logged() as lines:
            fit(model, path, max_epochs=1, callbacks=[SaveAt(f"{world()}")])
        return numbers_of([model.trace], 0), with_text(lines, "may repeat or leave out")

    run_ranks(run, 2, None)
    ((numbers, warnings),) = run_ranks(run, 1, "2-on_train_batch_end-1.ckpt")
    assert numbers == [4, 5] and len(warnings) == 1


def test_a_stock_checkpoint_goes_on_with_the_samples_not_yet_seen():
    def run():
        stock, saver = Validated(lambda: shuffled(16)), SaveAt("stock", "on_train_batch_end", "on_train_epoch_end")
        fit(stock, strategy=DDPStrategy(), accumulate_grad_batches=2, callbacks=[saver])
        results = []
        for path, trained in list(saver.saved.items())[1:6]:
            resumed = Validated(lambda: shuffled(16))
            trainer = fit(resumed, path, accumulate_grad_batches=2)
            assert (trainer.global_step, resumed.validations) == (4, 2), path
            results.append(stock.trace[: trained // 2 * 2] + resumed.trace)
        return results

    for traces in zip(*run_ranks(run, 2), strict=True):
        assert numbers_of(traces, 0) == list(range(16))
        assert numbers_of(traces, 1) == list(range(16))


def test_stock_lightning_resumes_from_our_file():
    def run():
        pl.seed_everything(0)
        saver = SaveAt("ours")
        fit(Model(LOADERS["stateful stream"]), callbacks=[saver], limit_train_batches=3)
        resumed = Model(LOADERS["stateful stream"])
        fit(resumed, next(iter(saver.saved)), DDPStrategy(), max_epochs=1, limit_train_batches=3)
        assert resumed.trace == [(0, [1]), (0, [2])]

    run_ranks(run, 1)

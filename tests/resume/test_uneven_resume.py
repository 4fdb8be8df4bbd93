"""A resume from each batch of uneven data, also while batches move between ranks."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader
from torchmetrics import SumMetric

from tests.data.kit import Model, Samples, SaveAt, Stream, Validated, check_resumes, fit, rank, sample, sweep
from tests.harness import run_ranks

COUNTS = 1, 7, 2  # two rounds in which batches move, and then a short one


class Overstated(Stream):
    def __len__(self):
        return 9


class Counting(Stream):
    """It counts its passes as each one ends."""

    passes = 0

    def __iter__(self):
        yield from (sample(number + 10 * self.passes) for number in self.numbers())
        self.passes += 1


class Stateful(IterableDataset):
    """A state from after its end would begin the next pass."""

    def __init__(self):
        self.place = self.passes = 0

    def __iter__(self):
        while self.place < COUNTS[rank()]:
            self.place += 1
            yield sample(100 * rank() + 10 * self.passes + self.place)
        self.place, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"place": self.place, "passes": self.passes}

    def load_state_dict(self, state):
        vars(self).update(state)


class Noisy(Samples):
    def __init__(self, count):
        super().__init__(count)
        self.generator = np.random.default_rng(rank())

    def __getitem__(self, index):
        return index + 100 * rank(), sample(index)[1] + self.generator.random()


def one_shot():
    for number in range((3, 11, 2)[rank()]):
        yield torch.tensor([100 * rank() + number]), sample(number)[1][None]


class Gathering(Validated):
    """Its loss depends on the other ranks' batches, and so on the stand-ins. Its totals go into the trace."""

    def __init__(self, loader):
        super().__init__(loader)
        self.count = SumMetric()

    def training_step(self, batch):
        loss = super().training_step(batch)
        self.count.update(1)
        return loss * (1 + self.all_gather(loss.detach()).mean() / 10 + random.random() / 10)

    def on_train_batch_end(self, *_):
        self.count.update(100)

    def on_train_epoch_end(self):
        self.validations += 10 * int(self.count.compute())
        self.count.reset()


LOCAL = {"strategy": {"grad_sync": "local_sgd", "sync_every": 3}}
CASES = {
    "stream": (lambda: DataLoader(Stream(*COUNTS)), {}),
    "no data": (lambda: DataLoader(Stream(0, 5, 3)), {"accumulate_grad_batches": 2}),
    "overstated": (lambda: DataLoader(Overstated(1, 7, 1)), {"accumulate_grad_batches": 2}),
    "overstated, validated early": (lambda: DataLoader(Overstated(*COUNTS)), {"val_check_interval": 0.7}),
    "even, overstated": (lambda: DataLoader(Overstated(3, 3, 3)), {"accumulate_grad_batches": 2}),
    "even, steps of 7": (lambda: DataLoader(Overstated(2, 2, 2)), {"strategy": {"micro_batches_per_step": 7}}),
    "counting": (lambda: DataLoader(Counting(*COUNTS)), {}),
    "stateful, accumulated": (lambda: StatefulDataLoader(Stateful()), {"accumulate_grad_batches": 2}),
    "sharded": (lambda: DataLoader(Noisy(COUNTS[rank()]), shuffle=True), {}),
    "workers": (lambda: DataLoader(Noisy(COUNTS[rank()]), shuffle=True, num_workers=2), {"max_epochs": 1}),
    "stream in workers": (lambda: DataLoader(Stream(*COUNTS), num_workers=2), {"max_epochs": 1}),
    "one-shot": (one_shot, {"limit_train_batches": 3}),
    "combined": (lambda: {"a": DataLoader(Stream(*COUNTS)), "b": DataLoader(Samples(2), shuffle=True)}, {}),
    "steps of 4": (lambda: DataLoader(Stream(1, 8, 2)), {"strategy": {"micro_batches_per_step": 4}}),
    "local_sgd": (lambda: DataLoader(Stream(2, 4, 0)), LOCAL),
    "local_sgd, stateful": (lambda: StatefulDataLoader(Stateful()), LOCAL | {"accumulate_grad_batches": 2}),
}


@pytest.mark.parametrize("case", sweep(CASES, set(CASES) - {"stream"}))
def test_a_resume_from_any_batch_is_the_same_run(case):
    loader, options = CASES[case]

    def run():
        pick = slice(1, None, 2) if case == "local_sgd, stateful" else slice(4)
        return check_resumes(
            "uneven", lambda: Gathering(loader), pick=pick, use_distributed_sampler=False, **options
        ).trace

    traces = run_ranks(run, 3)
    moved = [number for of, trace in enumerate(traces) for _, (number, *_) in trace if number // 100 != of]
    assert moved or case.startswith(("local_sgd", "even"))


class Fetching(Gathering):
    def training_step(self, dataloader_iter):
        return super().training_step(next(dataloader_iter)[0])


@pytest.mark.slow
@pytest.mark.parametrize("case", ["sharded", "stateful, accumulated"])
def test_a_step_that_fetches_for_itself_resumes_too(case):
    loader, options = CASES[case]
    options = {"pick": slice(4), "use_distributed_sampler": False, **options}
    traces = run_ranks(lambda: check_resumes("uneven", lambda: Fetching(loader), **options).trace, 3)
    assert [len(trace) for trace in traces] == [6] * 3


def test_another_world_size_skips_its_share_of_the_batches():
    def save():
        saver = SaveAt("three")
        fit(Model(lambda: DataLoader(Stream(*COUNTS))), callbacks=[saver], max_epochs=1)
        return list(saver.saved)[1]

    def resume(path):
        fit(model := Model(lambda: DataLoader(Stream(2, 8))), path, max_epochs=1)
        return [number for _, (number,) in model.trace]

    # Two rounds of three ranks are three of two. The last batch is a stand-in on rank 1.
    assert run_ranks(resume, 2, run_ranks(save, 3)[0]) == [[104, 106, 107], [103, 105, 107]]

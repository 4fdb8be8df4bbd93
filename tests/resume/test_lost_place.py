"""A rescue never gives a lost rank a survivor's place in data of its own."""

import pytest
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.data.kit import Model, rank, sample
from tests.resume.faults import saved_step
from tests.resume.test_lost_rank import assert_exact, fail, kill


class Files(IterableDataset):
    """It goes on where it was. The ranks' places are alike until one comes to its second file."""

    def __init__(self, sizes):
        self.size, self.file, self.line = sizes[rank()], 0, 0

    def __iter__(self):
        while True:
            if self.line >= self.size:
                self.file, self.line = self.file + 1, 0
            self.line += 1
            yield sample(1000 * rank() + 100 * self.file + self.line)


class SavedFiles(Files):
    def state_dict(self):
        return {"file": self.file, "line": self.line}

    def load_state_dict(self, state):
        vars(self).update(state)


def one_shot(counts):
    return (batch for batch, _ in zip(DataLoader(Files((99, 99))), range(counts[rank()]), strict=False))


class Plain(Model):
    seen = means = 0


def options(loader, sizes):
    return {"model": lambda: Plain(lambda: loader(sizes)), "accumulate_grad_batches": 1, "limit_train_batches": 7}


LOADERS = {
    "saved": lambda sizes: StatefulDataLoader(SavedFiles(sizes)),
    "attributes": lambda sizes: DataLoader(Files(sizes)),
    "one-shot": one_shot,
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "sizes", "hook", "step"),
    [
        ("saved", (50, 4), "on_before_backward", 6),
        ("attributes", (4, 50), "on_before_backward", 6),
        ("attributes", (50, 6), "on_train_epoch_start", 7),
        ("one-shot", (5, 20), "on_train_epoch_start", 7),
    ],
)
def test_places_that_have_parted_since_the_last_comparison(kind, sizes, hook, step):
    console = fail(kill(hook, step, 1), **options(LOADERS[kind], sizes))
    assert saved_step() is None
    assert "differs by rank, and that of rank 1 is lost" in console


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["saved", "attributes"])
def test_places_that_are_alike(kind):
    fail(kill("on_before_backward", 6, 1), **options(LOADERS[kind], (5, 5)))
    assert_exact(6, **options(LOADERS[kind], (5, 5)))

"""A sampler with a private generator cannot be dealt out, and that must not go unnoticed."""

import numpy as np
import pytest
import torch
from lightning.pytorch.demos.boring_classes import BoringModel
from torch.utils.data import DataLoader

from tests.harness import launch, make_trainer


class Private:
    def __init__(self, seed):
        self.generator = np.random.default_rng(seed)

    def __len__(self):
        return 32

    def __iter__(self):
        return iter(self.generator.permutation(32))


def train(seed, strategy):
    loader = DataLoader(torch.zeros(32, 32), batch_size=4, sampler=Private(seed))
    make_trainer(strategy, max_epochs=2).fit(BoringModel(), loader)


@pytest.mark.parametrize(
    ("seed", "strategy", "mentions", "fails"),
    [
        (3, {}, 0, False),
        (None, {}, 1, False),
        (None, {"deterministic": "invariant", "micro_batches_per_step": 2}, 1, True),
    ],
)
def test_orders_that_differ_by_rank(seed, strategy, mentions, fails):
    first, second = launch(train, 2, seed, strategy)
    assert [bool(first.code), bool(second.code)] == [fails] * 2
    assert min(first.output.count("drew another order on some ranks"), 1 if fails else 2) == mentions

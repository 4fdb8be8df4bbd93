"""A trained tensor that the data channel cannot carry, as one in host memory under NCCL, is averaged all the same."""

import torch

from lightning_coll.engines.parallel.bucketed_sync import BucketedSync
from tests.gpu.checks import ScaledOnTheHost
from tests.harness import run_ranks
from tests.parallel.models import MODES, assert_close, fit, plain_loop, weights


class SometimesScaled(ScaledOnTheHost):
    """In the first step only rank 1 uses it, and in the second no rank does."""

    def loss(self, batch):
        return super().loss(batch) * self.scale if batch[2][0] in (1, 8, 9) else self.last(self.first(batch[0])).sum()

    def on_train_end(self):
        assert self.scale not in self.trainer.strategy.parallel.core.bucketed.reducer.buckets.places


def test_it_trains_as_in_a_plain_loop():
    def train():
        BucketedSync._cannot_carry = lambda _, param: not isinstance(param, torch.nn.Parameter)
        modules = [SometimesScaled() for _ in MODES]
        for module, mode in zip(modules, MODES, strict=True):
            fit(module, {"grad_sync": mode}, accumulate_grad_batches=2)
        return [(weights(module), module.scale.detach()) for module in modules]

    expected = SometimesScaled()
    plain_loop(expected, 2, accumulate=2)
    for results in run_ranks(train, 2, backend="strict"):
        assert_close(results, [(weights(expected), expected.scale.detach())] * len(MODES))

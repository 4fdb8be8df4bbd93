"""The strategy's collectives work from inside a compiled step."""

import torch

from tests.harness import run_ranks
from tests.parallel.models import Net, fit


class Talkative(Net):
    def training_step(self, batch, _):
        strategy = self.trainer.strategy
        strategy.barrier()
        self.heard = strategy.broadcast(self.global_rank + 5), strategy.reduce_boolean_decision(self.global_rank == 0)
        return self.loss(batch)


def train():
    module = Talkative()
    fit(torch.compile(module, backend="eager"), {}, batches=2)
    return module.heard


def test_votes_in_a_compiled_step():
    assert run_ranks(train, 2) == [(5, False)] * 2

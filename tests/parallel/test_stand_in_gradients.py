"""A stand-in leaves no trace where its gradient does not pass through the reducer's hooks."""

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_coll import ranks
from tests.harness import make_trainer, run_ranks
from tests.parallel.models import Net, assert_close, batch, momentum, weights

BATCHES = 7  # on two ranks, the fourth round has a stand-in


class Strays(Net):
    """Takes another path in a stand-in, as a model that drops layers at random may."""

    takes_unused = True

    def loss(self, batch):
        loss = super().loss(batch)
        if not self.trainer.strategy.is_stand_in:
            return loss
        return 3 * loss + self.unused.bias.sum() if self.takes_unused else 3 * loss

    def training_step(self, batch, _):
        return {"loss": self.loss(batch), "tokens": 1}


class Assigns(Strays):
    def __init__(self, rounds, in_place=False):
        super().__init__(momentum)
        self.automatic_optimization, self.rounds, self.in_place = False, rounds, in_place
        self.takes_unused = rounds == 1  # one new gradient would have all of them averaged

    def training_step(self, batch, index):
        params = [param for param in self.parameters() if param.requires_grad]
        for param, new in zip(params, torch.autograd.grad(self.loss(batch), params, allow_unused=True), strict=True):
            if new is not None:
                param.grad = new if param.grad is None else param.grad.add_(new)
        if (index + 1) % self.rounds == 0:
            self.optimizers().step()
            self.zero_grad(set_to_none=not self.in_place)

    def on_train_epoch_end(self):
        if self.trainer.num_training_batches % self.rounds:
            self.optimizers().step()


class Edits(Net):
    """Its gradients have their weight by the time it replaces them."""

    def __init__(self, is_bare):
        super().__init__(momentum)
        self.automatic_optimization, self.is_bare = False, is_bare

    def training_step(self, batch, index):
        self.zero_grad()
        loss = 2 * self.loss(batch)
        loss.backward() if self.is_bare else self.manual_backward(loss)
        for param in self.parameters():
            param.grad = None if param.grad is None else param.grad / 2
        self.optimizers().step()


def fit(module, strategy, **options):
    data = [batch(i) for i in range(ranks.get_global_rank(), BATCHES, 2)]
    trainer = make_trainer(strategy, max_epochs=1, use_distributed_sampler=False, **options)
    trainer.fit(module, DataLoader(data, batch_size=None))
    return weights(module)


def plain_loop(size, rounds=1, in_place=False):
    """Each step adds up ``rounds`` means over ``size`` batches."""
    module = Net(momentum)
    optimizer = module.configure_optimizers()
    for number, first in enumerate(range(0, BATCHES, size), 1):
        torch.stack([module.loss(batch(i)) for i in range(BATCHES)[first : first + size]]).mean().backward()
        if number % rounds == 0 or first + size >= BATCHES:
            optimizer.step()
            optimizer.zero_grad(set_to_none=not in_place)
    return weights(module)


def check_torch_ddp():
    for rounds, more in (1, {"gradient_as_bucket_view": True}), (2, {}), (2, {"loss_weight_key": "tokens"}):
        actual = fit(Strays(momentum), {"grad_sync": "torch_ddp"} | more, accumulate_grad_batches=rounds)
        assert_close(actual, plain_loop(2 * rounds), case=more)


def check_assigned():
    sharded = {"grad_sync": "reduce_scatter"}
    for strategy, rounds, in_place in ({}, 1, False), (sharded, 2, False), ({}, 2, True), (sharded, 3, True):
        assert_close(fit(Assigns(rounds, in_place), strategy), plain_loop(2, rounds, in_place), case=(rounds, in_place))
    for is_bare in False, True:
        assert_close(fit(Edits(is_bare), {}), plain_loop(2), case=f"edited, {is_bare=}")


@pytest.mark.parametrize("check", [check_torch_ddp, check_assigned])
def test_the_weights_are_those_of_the_real_batches(check, backend):
    run_ranks(check, 2, backend=backend)

"""Buckets never meet another collective, and idle ranks never leave the others in a different one."""

from functools import partial

import pytest
import torch
import torch.distributed as dist

from lightning_coll import CollError, ranks
from lightning_coll.comm.backend import Communicator
from lightning_coll.engines.parallel import all_ranks
from tests.harness import launch, run_ranks
from tests.parallel.models import MODES, Net, assert_close, batch, fit, momentum, weights


class MeanInBackward(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        gradient = gradient.clone()
        dist.all_reduce(gradient)
        return gradient / dist.get_world_size()


class Branching(Net):
    """Only rank 0 uses the layer whose gradient comes first, so it alone has full buckets at the collective."""

    def __init__(self):
        super().__init__(momentum)
        self.twin = self.unused = self.frozen = None
        self.early = []

    def top(self, hidden, rank):
        return self.last(self.rare(hidden) if rank == 0 else hidden).square().mean()

    def training_step(self, batch, _):
        hidden = self.middle(self.first(batch[0]))
        return self.top(MeanInBackward.apply(hidden), self.global_rank)

    def on_train_batch_start(self, *_):
        before = Communicator.total_bytes_sent
        self.hook = self.first.weight.register_hook(lambda _: self.early.append(Communicator.total_bytes_sent - before))

    def on_train_batch_end(self, *_):
        self.hook.remove()


def test_a_collective_in_backward_with_a_layer_that_only_some_ranks_use():
    module = Branching()
    optimizer = momentum(module.parameters())
    for step in range(3):
        optimizer.zero_grad()
        below = [module.middle(module.first(batch(2 * step + rank)[0])) for rank in (0, 1)]
        above = [hidden.detach().requires_grad_() for hidden in below]
        (sum(module.top(hidden, rank) for rank, hidden in enumerate(above)) / 2).backward()
        torch.autograd.backward(below, [(above[0].grad + above[1].grad) / 2] * 2)
        optimizer.step()

    def train(mode):
        module = Branching()
        fit(module, {"grad_sync": mode}, batches=3)
        return weights(module), module.early

    first, second = run_ranks(
        lambda: [train(mode) for mode in MODES], 2, backend="strict"
    )  # two gloo ranks would use sends
    for result, _ in first + second:
        assert_close(result, weights(module))
    assert all(early[-1] > 0 for _, early in first)  # once the collective is over, buckets overlap with backward


class Plain(Branching):
    def training_step(self, batch, _):
        return self.top(self.middle(self.first(batch[0])), 0)


def test_without_such_collectives_buckets_wait_only_where_that_costs_no_memory():
    def train(mode):
        module = Plain()
        fit(module, {"grad_sync": mode}, batches=3)
        return [sent > 0 for sent in module.early]

    assert run_ranks(lambda: list(map(train, MODES)), 2)[0] == [[False, True, True], [True] * 3]


class Skipping(Branching):
    def training_step(self, batch, index):
        is_idle = index == 1 or (index == 3 and self.global_rank == 1)
        return None if is_idle else super().training_step(batch, index)

    def on_train_batch_end(self, _output, _batch, index):
        if index == 2:
            all_ranks.PATIENCE_S = 0.05


def test_an_idle_rank_that_the_others_backward_needs_is_refused():
    def train():
        module = Skipping()
        with pytest.raises(CollError if ranks.get_global_rank() == 1 else RuntimeError) as caught:
            fit(module, {"hang_timeout_s": None}, batches=4)
        return module.global_step, str(caught.value)

    step, message = launch(train, 2)[1].value
    assert step == 3  # a step in which all are idle is no reason
    assert "Rank 1: training_step returned None" in message and "Return loss * 0" in message


class SometimesIdle(Net):
    def training_step(self, batch, index):
        return None if index == 1 and self.global_rank == 1 else self.loss(batch)


class Forgotten(Net):
    def training_step(self, batch, _):
        self.loss(batch)


def test_idle_ranks_share_the_others_loss_and_a_step_with_no_loss_is_reported():
    def train():
        results = []
        for precision in ("64-true", "bf16-true"):
            module = SometimesIdle(partial(torch.optim.LBFGS, max_iter=3, line_search_fn="strong_wolfe"))
            fit(module, {}, batches=2, precision=precision)
            results.append(weights(module))
        print("forgotten:")
        fit(Forgotten(), {}, batches=2)
        return results

    first, second = launch(train, 2)
    assert (first.code, second.code) == (0, 0), first.output
    assert_close(first.value, second.value, 0)
    counts = [part.count("returned None on every rank") for part in first.output.split("forgotten:")]
    assert counts == [0, 1]

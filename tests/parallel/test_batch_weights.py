"""Stand-in batches and short steps, against a plain loop over the batches that count."""

import math

import pytest
import torch
from lightning.pytorch import Callback
from torch.utils.data import DataLoader

from lightning_coll import ranks
from tests.harness import make_trainer, run_ranks
from tests.parallel.models import Net, assert_close, batch, momentum, weights

NAN = "nan"
RARE = 6  # the only batch here that uses the layer of that name
# For each step and round, each rank's batch. One in a tuple is a stand-in.
STEPS = [
    [[0, 2, 3], [4, 5, (RARE,)]],
    [[(0,), (2,), (NAN,)], [(3,), (4,), (5,)]],
    [[(NAN,), 7, 8], [9, (NAN,), (0,)]],
    [[10, (RARE,), (2,)]],
]


def real_batches(rounds):
    return [entry for entries in rounds for entry in entries if not isinstance(entry, tuple)]


def load(entry):
    entry = entry[0] if isinstance(entry, tuple) else entry
    x, y, index = batch(0 if entry == NAN else entry)
    return x * math.nan if entry == NAN else x, y, index


class Deal(Callback):
    def __init__(self, steps):
        self.rounds = [(entries, len(real_batches(rounds))) for rounds in steps for entries in rounds]

    def on_train_batch_start(self, trainer, _module, _batch, index):
        entries, count = self.rounds[index]
        trainer.strategy.parallel.average_over(count)
        if isinstance(entries[trainer.global_rank], tuple):
            trainer.strategy.parallel.stand_in()


def fit(module, strategy, steps=STEPS, **options):
    deal = Deal(steps)
    data = DataLoader([load(entries[ranks.get_global_rank()]) for entries, _ in deal.rounds], batch_size=None)
    options |= {"max_epochs": 1, "use_distributed_sampler": False, "accumulate_grad_batches": len(steps[0])}
    make_trainer({"bucket_mb": 0.004} | strategy, callbacks=[deal], **options).fit(module, data)
    return weights(module)


def plain_loop(module, steps=STEPS):
    optimizer = module.configure_optimizers()
    for real in filter(None, map(real_batches, steps)):

        def closure(real=real):
            optimizer.zero_grad()
            loss = torch.stack([module.loss(batch(index)) for index in real]).mean()
            loss.backward()
            return loss

        optimizer.step(closure)
    return weights(module)


class Reader(Net):
    def on_after_backward(self):
        assert self.first.weight.grad.isfinite().all()


class Manual(Net):
    def __init__(self, is_bare):
        super().__init__(momentum)
        self.automatic_optimization, self.is_bare = False, is_bare

    def training_step(self, batch, _):
        self.optimizers().zero_grad()
        (torch.Tensor.backward if self.is_bare else self.manual_backward)(self.loss(batch))
        self.optimizers().step()


def lbfgs(params):
    return torch.optim.LBFGS(params, max_iter=3, line_search_fn="strong_wolfe")


def check_modes():
    expected, sharded = plain_loop(Net(momentum)), {"grad_sync": "reduce_scatter"}
    for strategy in {}, sharded, sharded | {"shard_gradients": False}:
        assert_close(fit(Net(momentum), strategy), expected, case=strategy)
    # These give a stand-in's parameters zeros, so it must use no others than the step's batches.
    steps = [[[(0,) if entry == (RARE,) else entry for entry in entries] for entries in rounds] for rounds in STEPS]
    assert_close(fit(Net(momentum), {"grad_sync": "torch_ddp"}, steps), expected, case="torch_ddp")
    assert_close(fit(Reader(momentum), sharded, steps), expected, case="on_after_backward")
    rounds = [[entries] for rounds in steps for entries in rounds]
    for is_bare in False, True:
        assert_close(fit(Manual(is_bare), {}, rounds), plain_loop(Net(momentum), rounds), case=f"manual {is_bare}")
    assert_close(fit(Net(lbfgs), {}, rounds), plain_loop(Net(lbfgs), rounds), case="LBFGS")


def test_a_step_is_the_mean_over_its_real_batches(backend):
    run_ranks(check_modes, 3, backend=backend)


class Contrastive(Net):
    def training_step(self, batch, _):
        own = self.first(batch[0])
        return self.against(own, self.all_gather(own, sync_grads=True))

    def against(self, own, everyone):
        return (own @ everyone.flatten(0, 1).T).logsumexp(1).mean()


def check_collective():
    actual = fit(Contrastive(momentum), {"grad_sync": "reduce_scatter"}, [[[0, (2,)]]])
    module = Contrastive(momentum)
    everyone = torch.stack([module.first(batch(index)[0]) for index in (0, 2)])
    module.against(everyone[0], everyone).backward()
    module.configure_optimizers().step()
    assert_close(actual, weights(module))


def test_a_stand_in_passes_on_what_other_ranks_send_through_a_collective():
    run_ranks(check_collective, 2)


class NegativeZero(Net):
    def training_step(self, _, index):
        return self.loss(self.data[index]) + (self.unused.bias * -0.0).sum()

    def on_before_optimizer_step(self, _):
        self.gradients = [None if param.grad is None else param.grad.view(torch.int64) for param in self.parameters()]


class InOrder(Deal):
    def on_train_batch_start(self, trainer, module, batch, index):
        super().on_train_batch_start(trainer, module, batch, index)
        entries = self.rounds[index][0]
        trainer.strategy.parallel.add_in_order([entries.index(real) for real in sorted(real_batches([entries]))])


def invariant_gradients(rounds):
    module = NegativeZero()
    module.data = [load(entries[ranks.get_global_rank()]) for entries in rounds]
    strategy = {"deterministic": "invariant", "micro_batches_per_step": 6}
    make_trainer(strategy, callbacks=[InOrder([rounds])], max_steps=1).fit(module, DataLoader(range(6)))
    assert module.unused.bias.grad.signbit().all()
    return module.gradients


@pytest.mark.slow
def test_a_stand_in_leaves_the_bits_of_the_invariant_sum_alone():
    two = run_ranks(invariant_gradients, 2, [[2, 0], [3, 4], [(NAN,), 5]])
    three = run_ranks(invariant_gradients, 3, [[(RARE,), 0, 2], [4, 5, 3]])
    assert_close(two[0], three[0], 0)

"""When gradients travel, what a rank holds, and what is refused."""

import gc

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from lightning_coll import ranks
from lightning_coll.comm.backend import Communicator
from tests.harness import launch, make_trainer, run_ranks
from tests.parallel.models import MODES, Net, assert_close, fit, momentum, own_batches, plain_loop, weights


class Traffic(Net):
    """Records the bytes sent in each batch: up to the last gradient, and in all."""

    def on_train_start(self):
        self.early, self.total = [], []
        self.first.weight.register_hook(lambda _: self.early.append(Communicator.total_bytes_sent - self.before))

    def on_train_batch_start(self, *_):
        self.before = Communicator.total_bytes_sent

    def on_train_batch_end(self, *_):
        self.total.append(Communicator.total_bytes_sent - self.before)


def measure_traffic(strategy):
    module = Traffic()
    fit(module, strategy, batches=6, accumulate_grad_batches=2)
    return module.early, module.total


@pytest.mark.parametrize(
    ("strategy", "quiet_while_accumulating"),
    [
        ({"grad_sync": "all_reduce"}, True),
        ({"grad_sync": "reduce_scatter", "shard_gradients": False}, True),
        ({"grad_sync": "reduce_scatter"}, False),
    ],
)
def test_buckets_leave_before_backward_ends(strategy, quiet_while_accumulating, backend):
    for early, total in run_ranks(measure_traffic, 2, strategy, backend=backend):
        assert all(0 < early[step] < total[step] for step in (3, 5))  # the first pass may hold them
        assert [total[0] == 0, total[2] == 0] == [quiet_while_accumulating] * 2


class Wide(pl.LightningModule):
    """Measures all live tensors at the end of backward, when memory peaks."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(10, 128), *(nn.Linear(128, 128) for _ in range(64)))

    def training_step(self, batch, _):
        return self.layers(batch[0].float()).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

    def on_train_batch_end(self, *_):
        if self.global_step == 2:
            self.held = live_bytes()
            with self.trainer.strategy.parallel.own_shares():
                self.state = sum(t.nbytes for entry in self.optimizers().state.values() for t in entry.values())


def live_bytes():
    """Bytes under all tensors, counted once where they overlap."""
    gc.collect()
    storages = (t.untyped_storage() for t in gc.get_objects() if type(t) in (torch.Tensor, nn.Parameter))
    total = end = 0
    for start, size in sorted({(storage.data_ptr(), storage.nbytes()) for storage in storages}):
        total, end = total + max(0, start + size - max(start, end)), max(end, start + size)
    return total


def measure_memory(mode):
    gc.freeze()
    module = Wide()
    size = sum(param.nbytes for param in module.parameters())
    fit(module, {"grad_sync": mode, "bucket_mb": 0.07}, batches=2)
    return module.state / size, (module.held - module.state - size) / size


@pytest.mark.parametrize(("mode", "share"), [("all_reduce", 1), ("reduce_scatter", 1 / 4)])
def test_a_rank_holds_its_share_of_gradients_and_state(mode, share, backend):
    for state, gradients in run_ranks(measure_memory, 4, mode, backend=backend):
        assert state == pytest.approx(2 * share, rel=0.05)
        assert share <= gradients < share + 0.1  # and two buckets in transit


class Scalar(Net):
    def __init__(self, optimizer):
        pl.LightningModule.__init__(self)
        self.gain = nn.Parameter(torch.tensor(0.5, dtype=torch.float64))
        self.empty = nn.Parameter(torch.empty(0, dtype=torch.float64))
        self.make_optimizer = optimizer

    def loss(self, batch):
        return (batch[0] * self.gain - batch[1]).square().mean()


def train_scalar():
    module = Scalar(momentum)
    trainer = fit(module, {"grad_sync": "reduce_scatter"}, gradient_clip_val=0.1)
    with trainer.strategy.parallel.own_shares():
        return weights(module), len(trainer.optimizers[0].state)


def test_ranks_that_own_nothing(backend):
    module = Scalar(momentum)
    plain_loop(module, 3, clip_norm=0.1)
    results = run_ranks(train_scalar, 3, backend=backend)
    assert [entries for _, entries in results] == [1, 0, 0]
    for result, _ in results:
        assert_close(result, weights(module))


def train_with_hook():
    calls = []

    def hook(state, bucket):
        state.append(bucket.index())
        return allreduce_hook(None, bucket)

    module = Net()
    fit(module, {"grad_sync": "torch_ddp", "ddp_comm_hook": hook, "ddp_comm_state": calls})
    return weights(module), len(calls)


def test_torch_ddp_runs_its_hook_on_cpu():
    module = Net()
    plain_loop(module, 2)
    for result, calls in run_ranks(train_with_hook, 2):
        assert calls >= 6
        assert_close(result, weights(module))


class Sparse(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(20, 4, sparse=True).double()

    def loss(self, batch):
        return self.table(batch[2]).square().mean()

    def training_step(self, batch, _):
        return self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def train_sparse(mode):
    module = Sparse()
    fit(module, {"grad_sync": mode})
    return weights(module)


@pytest.mark.parametrize("mode", MODES)
def test_sparse_gradients_point_to_torch_ddp(mode):
    outcomes = launch(train_sparse, 2, mode)
    assert all(outcome.code for outcome in outcomes)
    assert "the gradient of 'table.weight' is sparse" in outcomes[0].output + outcomes[1].output
    assert "grad_sync='torch_ddp'" in outcomes[0].output + outcomes[1].output


def test_torch_ddp_takes_sparse_gradients():
    module = Sparse()
    optimizer = module.configure_optimizers()
    for step in range(6):
        optimizer.zero_grad()
        (module.table(torch.tensor([2 * step, 2 * step + 1])).square().mean()).backward()
        optimizer.step()
    assert_close(run_ranks(train_sparse, 2, "torch_ddp")[1], weights(module))


def train_unlike(difference):
    module = Net()
    if ranks.get_global_rank() == 1 and difference == "shape":
        module.unused = nn.Linear(9, 8).double()
    elif ranks.get_global_rank() == 1:
        module.rare.bias.requires_grad = False
    make_trainer(max_steps=1).fit(module, own_batches(2))


@pytest.mark.parametrize(
    ("difference", "message"),
    [
        ("shape", "'unused.weight' is torch.float64[9, 9] on rank 0 but torch.float64[8, 9] on rank 1"),
        ("frozen", "'rare.bias' is trainable on rank 0 but missing on rank 1"),
    ],
)
def test_unlike_models_are_refused_by_name(difference, message):
    outcomes = launch(train_unlike, 2, difference)
    assert all(outcome.code for outcome in outcomes)
    assert message in outcomes[0].output + outcomes[1].output

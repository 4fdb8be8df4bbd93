"""Lightning's callbacks and torch's model features, against stock Lightning on one device."""

import copy
import signal
import threading

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch import callbacks
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.harness import make_trainer, run_ranks, script
from tests.parallel.models import (
    MODES,
    Net,
    adamw,
    assert_close,
    batch,
    fit,
    momentum,
    own_batches,
    plain_loop,
    weights,
)
from tests.parallel.parity import STRATEGIES, assert_parity
from tests.versions import optional_averaging


class Finetuned(Net):
    def __init__(self):
        super().__init__()
        self.backbone = self.first

    def configure_optimizers(self):
        return adamw(param for param in self.parameters() if param.requires_grad)


class Validated(Net):
    def validation_step(self, batch, _):
        self.loss(batch)


class Refrozen(Net):
    def on_train_batch_start(self, _, index):
        self.frozen.requires_grad_(index >= 2)
        self.last.requires_grad_(index != 3)


class Checkpointed(Net):
    """Runs one layer in two segments, so that a reentrant pass brings its gradient in two parts."""

    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant
        del self.unused  # its bucket would hold back all later ones

    def loss(self, batch):
        hidden = self.first(batch[0])
        for layer in (self.middle, self.rare, self.twin):
            hidden = checkpoint(layer, hidden.tanh(), use_reentrant=self.reentrant)
        return (self.last(hidden) - batch[1]).square().mean()


class Built(Net):
    def __init__(self):
        pl.LightningModule.__init__(self)

    def configure_model(self):
        if not hasattr(self, "first"):
            for name, layer in Net().named_children():
                self.add_module(name, layer)
            self.make_optimizer = adamw
            self.double()


class Assorted(Net):
    """Convolution in channels_last, an RNN, attention, complex weights, a view of a weight, and an outside one."""

    def __init__(self):
        super().__init__(momentum)
        self.conv = nn.Conv2d(2, 9, 3, padding=1).double().to(memory_format=torch.channels_last)
        self.rnn = nn.LSTM(5, 8, batch_first=True).double()
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True).double()
        self.phase = nn.Parameter(torch.randn(9, 8, dtype=torch.complex128))
        self.view = self.first.weight.detach()[:10]
        self.outside = torch.ones(10, dtype=torch.float64, requires_grad=True)

    def loss(self, batch):
        x = self.conv((batch[0] @ self.view * self.outside).view(-1, 2, 1, 5)).flatten(2)
        x = (self.rnn(x)[0] * self.phase).abs()
        return self.attention(x, x, x)[0].square().mean() + super().loss(batch)

    def configure_optimizers(self):
        return momentum([*self.parameters(), self.outside])

    def on_train_end(self):
        assert self.conv.weight.is_contiguous(memory_format=torch.channels_last)


class Aliased(Net):
    def __init__(self):
        super().__init__(momentum)
        self.twin.weight = nn.Parameter(self.middle.weight.data)


def scripted():
    module = Net()
    module.last.register_buffer("constant", torch.ones(2))
    module.last = script(module.last)
    return module


def averaging():
    return optional_averaging(avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.7))


SCENARIOS = {
    "finetuning": lambda: (Finetuned(), [callbacks.BackboneFinetuning(1, train_bn=False)], {"max_epochs": 3}),
    "freezing": lambda: (Refrozen(), [], {"accumulate_grad_batches": 2}),
    "ema": lambda: (Validated(), [averaging()], {"max_epochs": 2, "validate": True}),
    "validation_mid_window": lambda: (
        Validated(),
        [],
        {"validate": True, "val_check_interval": 2, "accumulate_grad_batches": 3},
    ),
    "swa": lambda: (Net(), [callbacks.StochasticWeightAveraging(0.01, 2, 2, device=None)], {"max_epochs": 3}),
    "accumulation": lambda: (Net(), [callbacks.GradientAccumulationScheduler({0: 4, 1: 1})], {"max_epochs": 2}),
    "checkpointing": lambda: (Checkpointed(reentrant=False), [], {}),
    "reentrant": lambda: (Checkpointed(reentrant=True), [], {"accumulate_grad_batches": 2}),
    "configure_model": lambda: (Built(), [], {}),
    "assorted": lambda: (Assorted(), [], {"gradient_clip_val": 0.3}),
    "scripted": lambda: (scripted(), [], {}),
    "aliased": lambda: (Aliased(), [], {}),
}


def test_matches_one_device():
    def scenario(fit):
        results = {}
        for name, build in SCENARIOS.items():
            module, extra, options = build()
            fit(module, callbacks=extra, **options)
            results[name] = weights(module)
        return results

    assert_parity(scenario)


def test_mixed_dtypes():
    class Mixed(Net):
        def loss(self, batch):
            return super().loss((self.narrow(batch[0].float()).double(), *batch[1:]))

    def scenario(fit):
        module = Mixed(momentum)
        module.narrow = nn.Linear(10, 10)
        fit(module, gradient_clip_val=0.3)
        return weights(module)

    assert_parity(scenario, tolerance=1e-6)


class Tunable(Net):
    lr = 0.001

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.lr)


def test_learning_rate_finder():
    def scenario(fit):
        module, finder = Tunable(), callbacks.LearningRateFinder(1e-4, 0.05, 16, early_stop_threshold=None)
        fit(module, batches=16, max_epochs=2, callbacks=[finder])
        return weights(module), module.lr, finder.optimal_lr.results["loss"]

    assert assert_parity(scenario, strategies=STRATEGIES[:2])[1] != Tunable.lr


@pytest.mark.parametrize("whole", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_torch_compile(whole):
    def scenario(fit):
        module = Net()
        if whole:
            fit(torch.compile(module, backend="aot_eager"), batches=3)
        else:
            module.middle.compile(backend="aot_eager")
            fit(module, batches=3)
        return weights(module)

    assert_parity(scenario)


class Normed(Net):
    def __init__(self):
        super().__init__(momentum)
        self.first = nn.Sequential(self.first, nn.BatchNorm1d(37).double())


def train_normed(mode):
    module = Normed()
    fit(module, {"grad_sync": mode})
    return weights(module)


@pytest.mark.parametrize("mode", [*MODES, "torch_ddp"])
def test_every_rank_ends_with_rank_zeros_batch_norm_statistics(mode):
    module = Normed()
    optimizer = momentum(module.parameters())
    for step in range(6):
        optimizer.zero_grad()
        (module.loss(batch(2 * step)) / 2).backward()
        kept = copy.deepcopy(module.first[1]._buffers)
        (module.loss(batch(2 * step + 1)) / 2).backward()
        module.first[1]._buffers.update(kept)
        optimizer.step()
    for result in run_ranks(train_normed, 2, mode):
        assert_close(result, weights(module))


class AllStages(Validated):
    test_step = Validated.validation_step

    def predict_step(self, batch, _):
        return self.loss(batch)


def leftovers(module):
    hooks = [p._post_accumulate_grad_hooks or p._backward_hooks for p in module.parameters()]
    hooks += [layer._forward_hooks or layer._forward_pre_hooks for layer in module.modules()]
    return {
        "hooks": sum(map(bool, [*hooks, nn.modules.module._global_forward_pre_hooks])),
        "classes": {type(param) for param in module.parameters()},
        "own memory": all(param.untyped_storage().nbytes() == param.nbytes for param in module.parameters()),
        "threads": {thread.name for thread in threading.enumerate()},
        "handlers": [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)],
    }


def run_stages(strategy):
    module = AllStages()
    before = leftovers(module)
    trainer = make_trainer(strategy, max_epochs=1, use_distributed_sampler=False)
    for stage in ["predict", "fit", "test", "validate", "fit", "predict", "test"]:
        getattr(trainer, stage)(module, own_batches(6))
        assert leftovers(module) == before, stage
        trainer.fit_loop.max_epochs += stage == "fit"
    return weights(copy.deepcopy(module))


@pytest.mark.parametrize("strategy", [*STRATEGIES, {"grad_sync": "torch_ddp"}], ids=str)
def test_stages_in_any_order_leave_a_plain_module(strategy):
    module = Net()
    plain_loop(module, 2)
    plain_loop(module, 2)
    for result in run_ranks(run_stages, 2, strategy):
        assert_close(result, weights(module))

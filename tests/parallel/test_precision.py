"""Lower precisions, against one process that takes the ranks' batches one after another."""

from functools import partial

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader

from tests.harness import current_backend, make_trainer, run_ranks
from tests.parallel.models import MODES, Net, assert_close, batch, fit, momentum, weights


def in_turn(module, batches=6, **options):
    trainer = make_trainer("auto", max_epochs=1, accumulate_grad_batches=2, **options)
    trainer.fit(module, DataLoader([batch(i) for i in range(2 * batches)], batch_size=None))
    return trainer


def train(fit, precision, optimizer=momentum, **options):
    module = Net(optimizer).float()
    fit(module, precision=precision, **options)
    return weights(module)


# Two ranks add the same two numbers that one process does, so even 16 bits must agree exactly.
@pytest.mark.parametrize("precision", ["32-true", "64-true", "bf16-mixed", "bf16-true"])
@pytest.mark.parametrize("mode", MODES)
def test_precision(mode, precision):
    class Untied(Net):  # a tied weight's two parts would be added in another order
        def __init__(self, optimizer):
            super().__init__(optimizer)
            self.twin.weight = torch.nn.Parameter(self.middle.weight.detach().clone())

    def train(fit):
        module = Untied(momentum).float()
        fit(module, precision=precision)
        return weights(module)

    (expected,) = run_ranks(train, 1, in_turn)
    for result in run_ranks(train, 2, partial(fit, strategy={"grad_sync": mode})):
        assert_close(result, expected, 0)


@pytest.mark.parametrize("mode", MODES)
def test_a_fused_optimizer_may_clip_under_bf16(mode):
    strategy, fused = partial(fit, strategy={"grad_sync": mode}), partial(torch.optim.AdamW, fused=True)
    (expected,) = run_ranks(lambda: train(in_turn, "bf16-mixed", torch.optim.AdamW, gradient_clip_val=0.01), 1)
    for result in run_ranks(lambda: train(strategy, "bf16-mixed", fused, gradient_clip_val=0.01), 2):
        assert_close(result, expected, 1e-6)


class Overflows(Net):
    """One element of one rank's gradient overflows in the third step."""

    def training_step(self, batch, _):
        overflow = int(batch[2][0]) == 5
        return self.loss(batch) + (self.last.bias[0] * 1e37 if overflow else 0)


def train_scaled(fit, optimizer, clip):
    device = "cuda" if current_backend() == "nccl" else "cpu"
    scaler = torch.amp.GradScaler(device, init_scale=256, growth_interval=3)
    module = Overflows(optimizer).float()
    fit(module, plugins=[MixedPrecision("16-mixed", device, scaler)], gradient_clip_val=clip)
    return weights(module), scaler.get_scale()


@pytest.mark.parametrize(("optimizer", "clip"), [(momentum, 0.3), (partial(torch.optim.AdamW, fused=True), None)])
@pytest.mark.parametrize("mode", MODES)
def test_an_overflow_on_one_rank_skips_the_step_on_all(mode, optimizer, clip, backend):
    ((expected, scale),) = run_ranks(train_scaled, 1, in_turn, optimizer, clip, backend=backend)
    assert scale == 256  # halved once, and doubled after three clean steps
    ours = partial(fit, strategy={"grad_sync": mode})
    for result, own_scale in run_ranks(train_scaled, 2, ours, optimizer, clip, backend=backend):
        assert own_scale == scale
        assert_close(result, expected, 1e-6)

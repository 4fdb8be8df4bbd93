"""NonFiniteGuard names where a NaN arose, and skips the step on every rank or on none."""

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision

from lightning_coll import ConfigError, NonFiniteError
from lightning_coll.callbacks import NonFiniteGuard
from lightning_coll.callbacks.non_finite_guard import FiniteLog
from tests.harness import launch, run_ranks
from tests.parallel.models import MODES, Net, assert_close, batch, fit, momentum, weights
from tests.parallel.test_drop_in import Normed


class BadGradient(Net):
    """In the given micro-batches the loss is finite, but one parameter's gradient is not."""

    def __init__(self, bad):
        super().__init__(momentum)
        self.bad = bad

    def loss(self, batch):
        bias = self.middle.bias
        return super().loss(batch) + ((bias - bias.detach()).sqrt().sum() if int(batch[2][0]) in self.bad else 0)


def stopped(module, strategy, guard, **options):
    with pytest.raises(NonFiniteError) as caught:
        fit(module, strategy, callbacks=[guard], **options)
    return str(caught.value)


@pytest.mark.parametrize("mode", [*MODES, "local_sgd"])
def test_names_the_rank_and_the_parameter(mode, backend):
    def train():
        return stopped(BadGradient({7}), {"grad_sync": mode}, NonFiniteGuard(), accumulate_grad_batches=2)

    for message in run_ranks(train, 3, backend=backend):
        assert "first arose at step 1, in:\n  rank 1: the gradient of 'middle.bias'\nCheck" in message


class BadBatch(Normed):
    def loss(self, batch):
        return super().loss((batch[0] * (torch.nan if int(batch[2][0]) in (2, 7) else 1), *batch[1:]))


@pytest.mark.parametrize("mode", [*MODES, "torch_ddp"])
def test_a_skipped_step_leaves_no_trace(mode):
    module = BadBatch()
    optimizer = momentum(module.parameters())
    for step in (0, 2, 4, 5):
        optimizer.zero_grad()
        (module.loss(batch(2 * step)) / 2).backward()
        kept = {name: buffer.clone() for name, buffer in module.first[1].named_buffers()}
        (module.loss(batch(2 * step + 1)) / 2).backward()
        module.first[1]._buffers.update(kept)
        optimizer.step()

    def train():
        module, guard = BadBatch(), NonFiniteGuard(action="skip", max_skips=2)
        fit(module, {"grad_sync": mode}, callbacks=[guard])
        assert guard.skipped == 2
        assert not any(param._backward_hooks for param in module.parameters())
        return weights(module), stopped(BadBatch(), {"grad_sync": mode}, NonFiniteGuard(action="skip", max_skips=1))

    outcomes = launch(train, 2)
    assert [outcome.code for outcome in outcomes] == [0, 0], outcomes[0].output
    assert "step 1, in:\n  rank 0: the loss, then the gradient of 'last." in outcomes[0].output
    assert "Whole gradients" not in outcomes[0].output
    for result, message in (outcome.value for outcome in outcomes):
        assert_close(result, weights(module))
        assert "step 3, in:\n  rank 1: the loss" in message
        assert "raise max_skips, now 1" in message


class SecondStepFails(Normed):
    """Takes two steps per batch. Only the second sees a NaN, and only in the first batch."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        for factor in (1, 1 if index else torch.nan):
            self.optimizers().zero_grad()
            self.manual_backward(self.loss((batch[0] * factor, *batch[1:])))
            self.optimizers().step()


def test_a_batchs_second_step_may_be_skipped_too():
    def train():
        module = SecondStepFails()
        fit(module, {}, batches=2, callbacks=[NonFiniteGuard(action="skip")])
        return [name for name, tensor in weights(module).items() if not tensor.isfinite().all()]

    assert run_ranks(train, 2) == [[], []]


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_late_answer_comes_before_the_next_checkpoint(monkeypatch, weights_only):
    read = FiniteLog.read
    monkeypatch.setattr(FiniteLog, "read", lambda log, wait: read(log, wait) if wait else ())  # as a busy GPU

    class Saves(BadGradient):
        def on_train_batch_end(self, *_):
            self.trainer.save_checkpoint("last.ckpt", weights_only)

    for message in run_ranks(stopped, 2, Saves({5}), {}, NonFiniteGuard()):
        assert "first arose at step 2, in:\n  rank 1" in message
    assert torch.load("last.ckpt")["global_step"] == 2


def test_a_scalers_overflows_are_normal_until_they_never_end():
    def options():
        return {"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 256))], "batches": 40}

    def train():
        sharded = {"grad_sync": "reduce_scatter"}
        trainer = fit(BadGradient({1, 3, 8}).float(), sharded, callbacks=[NonFiniteGuard()], **options())
        endless = stopped(BadGradient(range(5, 80, 2)).float(), sharded, NonFiniteGuard(), **options())
        return trainer.precision_plugin.scaler.get_scale(), endless

    for scale, message in run_ranks(train, 2):
        assert scale == 32
        assert "step 31, in:\n  rank 1: the gradient of 'middle.bias'" in message


def test_a_bad_action_is_refused():
    with pytest.raises(ConfigError, match=r"NonFiniteGuard\(action='skipp'\).*Did you mean 'skip'"):
        NonFiniteGuard(action="skipp")

"""User code that holds on to weights, or swaps parameters and optimizer state, while training runs."""

import copy

import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.plugins import MixedPrecision, Precision
from torch import nn

from lightning_coll import CollError, ConfigError
from tests.harness import run_ranks
from tests.parallel.models import Net, adamw, assert_close, fit, momentum, own_batches, weights
from tests.parallel.parity import assert_parity
from tests.parallel.test_drop_in import Finetuned

SHARDED = {"grad_sync": "reduce_scatter"}


class KeptViews(Net):
    """A hand-written moving average, which looks the weights up once."""

    def on_train_start(self):
        self.live, self.average = self.state_dict(), weights(self)

    def on_train_batch_end(self, *_):
        for name, average in self.average.items():
            average.lerp_(self.live[name].cpu(), 0.5)

    def on_train_end(self):
        self.load_state_dict(self.average)


class NewHead(Net):
    def on_train_batch_start(self, _, index):
        if index == 2:
            optimizer = self.optimizers(use_pl_optimizer=False)
            optimizer.state.pop(self.last.weight, None)
            self.last.weight = nn.Parameter(self.last.weight.detach() / 2)
            optimizer.param_groups[0]["params"][:] = self.parameters()


class RolledBack(Net):
    def configure_optimizers(self):
        optimizer = torch.optim.Adagrad(self.parameters(), initial_accumulator_value=0.1)
        self.saved = copy.deepcopy(optimizer.state_dict())
        return optimizer

    def on_train_batch_start(self, _, index):
        if index == 3:
            self.optimizers(use_pl_optimizer=False).load_state_dict(self.saved)


@pytest.mark.parametrize("kind", [KeptViews, NewHead, RolledBack])
def test_matches_one_device(kind):
    def scenario(fit):
        module = kind()
        fit(module)
        return weights(module)

    assert_parity(scenario)


class Thawed(Net):
    """Adagrad has state for the frozen layer, which thaws in the middle of a window."""

    def on_train_batch_start(self, _, index):
        self.frozen.requires_grad_(index >= 2)

    def on_train_batch_end(self, _output, _batch, index):
        if index == 2:
            self.trainer.save_checkpoint("thawed.ckpt")


def test_state_may_be_saved_between_a_thaw_and_the_next_step():
    def scenario(fit):
        trainer = fit(Thawed(torch.optim.Adagrad), batches=4, accumulate_grad_batches=2)
        trainer.strategy.barrier()
        return torch.load("thawed.ckpt")["optimizer_states"][0]["state"]

    assert_parity(scenario, strategies=[SHARDED])


def test_a_parameter_kept_out_of_the_exchange_is_still_unscaled_and_clipped():
    def train(mode):
        module = Net(momentum).float()
        module._ddp_params_and_buffers_to_ignore = ["last.bias"]
        plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 256))
        fit(module, {"grad_sync": mode}, batches=2, plugins=[plugin], gradient_clip_val=0.1)
        return weights(module)

    for sharded, whole in run_ranks(lambda: (train("reduce_scatter"), train("all_reduce")), 2):
        assert_close(sharded, whole, 1e-6)


class LateBuffer(Net):
    def on_fit_start(self):
        self.register_buffer("latest", torch.zeros((), device=self.device))

    def training_step(self, batch, _):
        self.latest.copy_(batch[2][0])
        return self.loss(batch)


def test_a_buffer_that_a_hook_adds_takes_rank_zeros_value():
    assert run_ranks(lambda: fit(LateBuffer(), {}, batches=2).lightning_module.latest.item(), 2) == [2, 2]


def test_torch_ddp_refuses_a_parameter_that_it_would_not_average():
    def train():
        unfreeze = callbacks.BackboneFinetuning(1, train_bn=False)
        with pytest.raises(ConfigError, match=r"'first.weight' was frozen.*grad_sync='all_reduce'"):
            fit(Finetuned(), {"grad_sync": "torch_ddp"}, batches=1, max_epochs=2, callbacks=[unfreeze])
        fit(Net(adamw), {"grad_sync": "torch_ddp"}, batches=1)  # one that stays frozen is no reason

    run_ranks(train, 2)


class Adapts(Net):
    def test_step(self, batch, _):
        with torch.enable_grad():
            self.loss(batch).backward()
        self.optimizers().step()


def test_a_step_outside_fit_is_refused():
    def train(mode):
        trainer = fit(module := Adapts(), {"grad_sync": mode}, batches=1, inference_mode=False)
        with pytest.raises(CollError, match=r"Rank \d: an optimizer steps outside fit"):
            trainer.test(module, own_batches(1))

    run_ranks(lambda: [train(mode) for mode in ("all_reduce", "reduce_scatter", "local_sgd")], 2)


class PosesAsAutomatic(Net):
    """Flips the switch around a call, as code does that wants to get past one of Lightning's checks."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, _):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.automatic_optimization = True
        self.optimizers().step()
        self.automatic_optimization = False
        self.last.bias.grad = batch[1].mean(0).to(self.device)  # only under manual optimization is this averaged
        self.optimizers(use_pl_optimizer=False).step()


def test_the_kind_of_optimization_may_change_within_a_step():
    def scenario(fit):
        fit(module := PosesAsAutomatic(), batches=3)
        return weights(module)

    assert_parity(scenario, strategies=[{}])


class LargestElement(Precision):
    def clip_gradients(self, optimizer, clip_val, gradient_clip_algorithm):
        self.clip_grad_by_norm(optimizer, clip_val, norm_type=torch.inf)

    def clip_grad_by_norm(self, optimizer, clip_val, norm_type=2):
        nn.utils.clip_grad_norm_(self.main_params(optimizer), clip_val, norm_type)


def test_a_plugin_may_clip_with_arguments_of_its_own():
    def scenario(fit):
        fit(module := Net(momentum), batches=2, plugins=[LargestElement()], gradient_clip_val=0.01)
        return weights(module)

    assert_parity(scenario, strategies=[{}])

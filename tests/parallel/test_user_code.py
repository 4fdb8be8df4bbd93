"""Modules that take part in optimisation themselves."""

import lightning.pytorch as pl
import pytest
import torch
from torch import nn

from tests.harness import launch, run_ranks
from tests.parallel.models import MODES, Net, adamw, assert_close, batch, fit, momentum, weights
from tests.parallel.parity import STRATEGIES, assert_parity


def gradients(module):
    return {name: p.grad.detach().cpu().clone() for name, p in module.named_parameters() if p.grad is not None}


@pytest.mark.parametrize(
    ("hook", "place"),
    [
        ("on_after_backward", "module"),
        ("on_before_optimizer_step", "callback"),
        ("on_before_zero_grad", "module"),
        pytest.param("on_after_backward", "callback", marks=pytest.mark.slow),
        pytest.param("on_before_optimizer_step", "module", marks=pytest.mark.slow),
        pytest.param("on_before_zero_grad", "callback", marks=pytest.mark.slow),
    ],
)
def test_hooks_see_whole_averaged_gradients(hook, place):
    def scenario(fit):
        seen = []

        def look(*_):
            seen.append(gradients(module))
            nn.utils.clip_grad_norm_(module.parameters(), 0.2)

        module = (type("Reader", (Net,), {hook: look}) if place == "module" else Net)(momentum)
        callbacks = [pl.callbacks.LambdaCallback(**{hook: look})] if place == "callback" else []
        fit(module, batches=4, accumulate_grad_batches=2, callbacks=callbacks)
        return weights(module), seen

    assert assert_parity(scenario)[1][-1]


class OwnClipping(Net):
    def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
        self.first.weight.grad = self.first.weight.grad / self.first.weight.grad.norm()
        self.last.bias.grad = None
        self.clip_gradients(optimizer, 0.5, "norm")


class OwnBackward(Net):
    def backward(self, loss):
        loss.backward(retain_graph=True)
        self.first.weight.grad.div_(self.first.weight.grad.norm())
        (loss / 2).backward()


class OwnStep(Net):
    def optimizer_step(self, epoch, index, optimizer, closure):
        closure()
        self.last.weight.grad.mul_(self.first.weight.grad.norm())
        optimizer.step()

    def optimizer_zero_grad(self, epoch, index, optimizer):
        optimizer.zero_grad(set_to_none=False)


class StepHooks(Net):
    def on_train_start(self):
        optimizer = self.optimizers(use_pl_optimizer=False)
        optimizer.register_step_post_hook(self.shrink)

    @torch.no_grad()
    def shrink(self, *_):
        self.middle.weight.div_(self.middle.weight.norm() + self.middle.weight.grad.norm())


class Gan(Net):
    """Two optimizers, several backward passes per step, and clipping in between."""

    def __init__(self, toggle):
        super().__init__()
        self.automatic_optimization, self.toggle = False, toggle
        self.critic = nn.Sequential(nn.Linear(10, 70), nn.Tanh(), nn.Linear(70, 1)).double()

    def configure_optimizers(self):
        return adamw([*self.first.parameters(), *self.last.parameters()]), momentum(self.critic.parameters())

    def training_step(self, batch, index):
        maker, critic = self.optimizers()
        fake = self.last(self.first(batch[0]).tanh())
        critic.zero_grad()
        with critic.toggle_model(sync_grad=False) if self.toggle else torch.enable_grad():
            self.manual_backward(self.critic(fake.detach()).sigmoid().mean())
        self.manual_backward(self.critic(batch[1]).neg().sigmoid().mean())
        self.clip_gradients(critic, 0.05)
        critic.step()
        with self.toggled_optimizer(maker) if self.toggle else torch.enable_grad():
            self.manual_backward(-self.critic(fake).mean())
            if index % 2:
                maker.step()
                maker.zero_grad()


class ByHand(Net):
    """Goes round ``manual_backward`` and Lightning's wrapper of the optimizer."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        optimizer = self.optimizers(use_pl_optimizer=index % 2 == 0)
        optimizer.zero_grad()
        if index > 1:
            self.manual_backward(self.last.weight.square().sum())
        if index % 3:
            self.loss(batch).backward()
        else:
            (self.first.weight.grad,) = torch.autograd.grad(self.loss(batch), self.first.weight)
        optimizer.step()


class ClipsLocalPasses(ByHand):
    """Clips gradients that no pass has averaged yet."""

    def training_step(self, batch, index):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        with optimizer.toggle_model(sync_grad=False):
            (self.manual_backward if index % 2 else torch.Tensor.backward)(self.loss(batch))
        self.clip_gradients(optimizer, 0.1)
        optimizer.step()


class SecondPass(Net):
    """As adversarial training does, adds another pass once the first gradient is known."""

    def training_step(self, batch, _):
        self.batch = batch
        return self.loss(batch)

    def on_before_optimizer_step(self, _):
        self.loss((self.batch[0] * 1.1, *self.batch[1:])).backward()


class OwnClipGradients(Net):
    def clip_gradients(self, *_, **__):
        nn.utils.clip_grad_norm_(self.parameters(), 0.1)


MODULES = {
    "clipping": OwnClipping,
    "backward": OwnBackward,
    "step": OwnStep,
    "step_hooks": StepHooks,
    "gan": lambda: Gan(toggle=False),
    "toggled_gan": lambda: Gan(toggle=True),
    "by_hand": ByHand,
    "clips_local_passes": ClipsLocalPasses,
    "second_pass": SecondPass,
    "clip_gradients": OwnClipGradients,
}


def fit_each(fit):
    modules = {}
    for name, build in MODULES.items():
        modules[name] = build()
        fit(modules[name])
    return {name: weights(module) for name, module in modules.items()}


def test_modules_that_optimise_by_themselves():
    assert_parity(fit_each, backend="strict", strategies=STRATEGIES[::2])


@pytest.mark.slow
def test_so_they_do_in_every_mode_on_every_backend(backend):
    assert_parity(fit_each, backend=backend)


class Logs(Net):
    def on_before_optimizer_step(self, _):
        self.seen = type(self.first.weight.grad) is torch.Tensor, self.trainer.strategy.grad_norm().item()


def look(reads_gradients):
    module = Logs()
    module.reads_gradients = reads_gradients
    fit(module, {"grad_sync": "reduce_scatter"})
    return module.seen


def test_whole_gradients_cost_one_log_line_and_can_be_declined():
    reader, disclaimer = (launch(look, 2, reads) for reads in (True, False))
    line = "Whole gradients are kept for Logs.on_before_optimizer_step"
    assert [outcome.output.count(line) for outcome in reader + disclaimer] == [1, 0, 0, 0]
    assert (reader[0].value[0], disclaimer[0].value[0]) == (True, False)
    assert disclaimer[0].value[1] == pytest.approx(reader[0].value[1], abs=1e-12)


IDLE = {1, 4, 5, 7, 10, 11}  # with two ranks, both are idle in the third and sixth batch


class Idle(Net):
    def training_step(self, batch, _):
        return None if int(batch[2][0]) in IDLE else self.loss(batch)

    def on_train_batch_end(self, output, batch, _):
        assert ("loss" in output) == (int(batch[2][0]) not in IDLE)


def train_idle(mode, accumulate):
    module = Idle()
    fit(module, {"grad_sync": mode}, accumulate_grad_batches=accumulate, gradient_clip_val=0.3)
    return weights(module)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_rank_that_returns_none_adds_no_gradient(mode, accumulate, backend):
    module = Net()
    optimizer, step = adamw(module.parameters()), 2 * accumulate
    for first in range(0, 12, step):
        optimizer.zero_grad()
        for index in set(range(first, first + step)) - IDLE:
            (module.loss(batch(index)) / step).backward()
        nn.utils.clip_grad_norm_(module.parameters(), 0.3)
        optimizer.step()
    for result in run_ranks(train_idle, 2, mode, accumulate, backend=backend):
        assert_close(result, weights(module))


class MidWindow(Net):
    def on_train_batch_end(self, *_):
        strategy = self.trainer.strategy
        flat = torch.cat([gradient.flatten() for gradient in gradients(self).values()] or [torch.zeros(0)])
        self.norms.append((strategy.grad_norm() if hasattr(strategy, "grad_norm") else flat.norm()).item())


def test_grad_norm_is_global_in_the_middle_of_a_window():
    def scenario(fit):
        module = MidWindow()
        module.norms = []
        fit(module, accumulate_grad_batches=3)
        return weights(module), module.norms

    zero1 = {"grad_sync": "reduce_scatter", "shard_gradients": False}
    assert_parity(scenario, strategies=[zero1, *({"grad_sync": mode} for mode in [*MODES, "torch_ddp"])])


class Forgetful(Net):
    """Throws away what has accumulated, in each of the three ways."""

    def on_train_batch_start(self, _, index):
        if index % 3 == 1:
            [self, self.optimizers(), self.trainer.optimizers[0]][index // 3].zero_grad()


def test_zero_grad_in_the_middle_of_a_window():
    def scenario(fit):
        module = Forgetful(momentum)
        fit(module, batches=9, accumulate_grad_batches=3)
        return weights(module)

    assert_parity(scenario)

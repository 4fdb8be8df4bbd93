"""Seeded mixes of options, and of what user code does to gradients and state in each hook, against one device."""

import copy
import random

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from tests.harness import run_ranks
from tests.parallel.models import Net, adamw, assert_close, fit, fit_alone, momentum, weights

BATCHES = 6
SHARDED = {"grad_sync": "reduce_scatter"}
OPTIONS = [{}, SHARDED, SHARDED, SHARDED | {"overlap_param_gather": True}, SHARDED | {"shard_gradients": False}]
HOOKS = ["batch_start", "forward", "before_zero_grad", "before_backward", "after_backward", "before_step", "batch_end"]


def gradients(layer):
    return [param.grad for param in layer.parameters() if param.grad is not None]


def scale(module, layer):
    for gradient in gradients(layer):
        gradient.mul_(0.5)


def scale_data(module, layer):
    for gradient in gradients(layer):
        gradient.data[:3] *= 2


def scale_all(module, layer):
    torch._foreach_mul_([torch.ones(1), *gradients(module)], 0.7)


def replace(module, layer):
    for param in layer.parameters():
        param.grad = None if param.grad is None else param.grad * 0.3


def assign(module, layer):
    layer.bias.grad = torch.full_like(layer.bias, 0.01)


def assign_data(module, layer):
    for gradient in gradients(layer):
        gradient.data = gradient.data * 0.9


def clear(module, layer):
    layer.zero_grad()


def clear_all(module, layer):
    module.zero_grad()
    assign(module, module.last)  # torch's own clipping and scaler need one gradient


def zero(module, layer):
    layer.zero_grad(set_to_none=False)


def freeze(module, layer):
    if layer is not module.last:
        layer.requires_grad_(not layer.bias.requires_grad)


def add_a_pass(module, layer):
    with torch.enable_grad():
        module.loss(module.batch).backward()


def clip(module, layer):
    nn.utils.clip_grad_norm_(layer.parameters(), 0.05)


def read(module, layer):
    module.seen.append(torch.stack([torch.zeros(()), *(g.sum() for g in gradients(layer))]).sum().double())


def scale_state(module, layer):
    for value in module.trainer.optimizers[0].state.get(layer.weight, {}).values():
        value.mul_(0.5 if value.dim() else 1)


def drop_state(module, layer):
    module.trainer.optimizers[0].state.pop(layer.weight, None)


def reload_state(module, layer):
    optimizer = module.trainer.optimizers[0]
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))


# While gradients accumulate, a rank may hold its own or the mean. Only what is linear gives the same for both.
LINEAR = [scale, scale_data, scale_all, replace, assign, assign_data, clear, clear_all, zero]
LINEAR += [scale_state, drop_state, reload_state]


class Meddler(Net):
    reads_gradients = False

    def __init__(self, rng, accumulate):
        super().__init__(rng.choice([adamw, momentum]))
        self.plan, self.seen = [], []
        for _ in range(rng.randint(2, 12)):
            index, hook = rng.randrange(BATCHES), rng.choice(HOOKS)
            is_mean = hook == "before_step" or (hook == "batch_end" and (index + 1) % accumulate == 0)
            ways = LINEAR + [clip, read] * 3 * is_mean + [freeze] * 4 * (hook in ("batch_start", "batch_end"))
            ways += [add_a_pass] * 2 * (hook in ("forward", "batch_end"))
            layer = rng.choice(["first", "middle", "twin", "rare", "unused", "frozen", "last"])
            self.plan.append((index, hook, rng.choice(ways), layer))

    def meddle(self, now):
        for index, hook, way, layer in self.plan:
            if (index, hook) == (self.index, now):
                way(self, getattr(self, layer))

    def on_train_batch_start(self, batch, index):
        self.batch, self.index = batch, index
        self.meddle("batch_start")

    def training_step(self, batch, _):
        self.meddle("forward")
        return self.loss(batch)

    def on_before_zero_grad(self, _):
        self.meddle("before_zero_grad")

    def on_before_backward(self, _):
        self.meddle("before_backward")

    def on_after_backward(self):
        self.meddle("after_backward")

    def on_before_optimizer_step(self, _):
        self.meddle("before_step")

    def on_train_batch_end(self, *_):
        self.meddle("batch_end")


def train(seed, run):
    rng = random.Random(seed)
    strategy, accumulate, keeps_whole = rng.choice(OPTIONS), rng.choice([1, 2, 3]), rng.random() < 0.2
    module = Meddler(rng, accumulate)
    module.reads_gradients = keeps_whole
    options = rng.choice(
        [{}, {"gradient_clip_val": 0.3}, {"gradient_clip_val": 0.02, "gradient_clip_algorithm": "value"}]
    )
    if rng.random() < 0.25:
        options["plugins"] = [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=4))]
    case = f"seed {seed}: {strategy}, {accumulate=}, {keeps_whole=}, {options}, "
    case += str(
        [(index, hook, way.__name__, layer) for index, hook, way, layer in sorted(module.plan, key=lambda x: x[0])]
    )
    run(module, strategy, batches=BATCHES, accumulate_grad_batches=accumulate, **options)
    return case, (weights(module), module.seen)


def train_each(seeds, run):
    return [train(seed, run) for seed in seeds]


@pytest.mark.parametrize(("world", "backend", "seeds"), [(1, "gloo", range(4)), (2, "strict", range(4, 16))])
def test_training_goes_as_on_one_device(world, backend, seeds):
    def alone(module, _, **options):
        fit_alone(module, world, **options)

    (expected,) = run_ranks(train_each, 1, seeds, alone)
    for results in run_ranks(train_each, world, seeds, fit, backend=backend):
        for (case, result), (_, right) in zip(results, expected, strict=True):
            assert_close(result, right, case=case)

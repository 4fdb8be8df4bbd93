"""Compression and local SGD do what their definitions say, and resume exactly."""

import copy

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist

from lightning_coll.comm.backend import Communicator
from lightning_coll.engines.parallel.replicas import differing
from tests.harness import launch, run_ranks
from tests.parallel import core
from tests.parallel.models import MODES, Net, adamw, assert_close, batch, fit, momentum, plain_loop, weights
from tests.versions import optional_averaging


def largest_difference(first, second):
    return max((first[name] - second[name]).abs().max().item() for name in first)


class Scaled(Net):
    """Gradients are ``scale`` times the usual, and the learning rate makes up for it."""

    def __init__(self, scale):
        super().__init__(lambda params: torch.optim.SGD(params, lr=0.05 / scale))
        self.scale = scale
        self.float()

    def loss(self, batch):
        return super().loss(batch) * self.scale


def train_scaled(options, scale):
    with core.build(Scaled(scale), options | {"bucket_mb": 0.02}) as parallel:
        before = Communicator.total_bytes_sent
        core.take_steps(parallel, 6)
        return weights(parallel.module), Communicator.total_bytes_sent - before


@pytest.mark.parametrize(("compression", "epsilon"), [("bf16", 2**-8), ("fp16", 2**-11)])
@pytest.mark.parametrize("mode", MODES)
def test_16_bits_halve_the_traffic_at_any_scale(mode, compression, epsilon, backend):
    def train():
        exact = train_scaled({"grad_sync": mode}, 1)
        return exact, [train_scaled({"grad_sync": mode, "compression": compression}, s) for s in (1e-12, 1, 1e9)]

    ((exact, exact_bytes), results), *others = core.on_ranks(train, 3, backend=backend)
    way = largest_difference(exact, weights(Scaled(1)))
    for i, (result, sent) in enumerate(results):
        assert 0 < largest_difference(result, exact) < 2 * epsilon * way
        assert 0.5 <= sent / exact_bytes < 0.52
        for _, other in others:
            assert_close(other[i][0], result, 0)


class Constant(pl.LightningModule):
    """Rank ``r``'s gradient is ``gradients[r]`` in every step."""

    def __init__(self, gradients):
        super().__init__()
        self.weight, self.gradients = torch.nn.Parameter(torch.zeros_like(gradients[0])), gradients

    def loss(self, _):
        return (self.weight * self.gradients[dist.get_rank()].to(self.device)).sum()

    def make_optimizer(self, params):
        return torch.optim.SGD(params, lr=1)


def train_constant(gradients, strategy, batches):
    module = Constant(gradients)
    core.train(module, strategy, batches)
    return -module.weight.detach().cpu()


def test_16_bit_parts_are_added_in_32_bits(backend):
    gradients = [torch.full((256,), value) for value in (4096.0, 4.0, 4.0, -4096.0)]  # bf16 has 1024 + 1 == 1024

    def train():
        return [
            train_constant([g.to(dtype) for g in gradients], {"grad_sync": mode, "compression": compression}, 1)
            for mode in MODES
            for compression in ("bf16", "fp16")
            for dtype in (torch.float32, torch.bfloat16)
        ]

    for results in core.on_ranks(train, 4, backend=backend):
        assert [result.tolist() for result in results] == [[2] * 256] * 8


def test_powersgd_feeds_its_error_back(backend):
    gradients = torch.randn(2, 40, 30, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    strategy, mean = {"compression": "powersgd", "powersgd_rank": 2}, gradients.mean(0)
    results = core.on_ranks(lambda: [train_constant(gradients, strategy, n) / n for n in (1, 150)], 2, backend=backend)
    assert_close(results[0], results[1], 0)
    one, many = results[0]
    assert torch.linalg.matrix_rank(one) == 2
    assert (one - mean).norm() > 0.8 * mean.norm()
    assert (many - mean).norm() < 0.1 * mean.norm()  # what a step leaves out, later ones deliver


class StartsFromZero(Constant):
    """As behind a layer that starts at zero, the first gradient is zero. Steps by hand, so under autocast."""

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())

    def training_step(self, batch, index):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch) * index)
        self.optimizers().step()


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_powersgd_outlives_a_zero_gradient(precision):
    gradient = torch.zeros(40, 30)
    gradient[20] = torch.linspace(1, 2, 30)  # an embedding with one row in use

    def train():
        module = StartsFromZero([gradient, gradient])
        module.automatic_optimization = False
        fit(module, {"compression": "powersgd"}, 2, precision=precision)
        return -module.weight.detach()

    assert_close(run_ranks(train, 2)[1], gradient, 1e-5)


LOCAL = {"grad_sync": "local_sgd", "sync_every": 3}
DILOCO = LOCAL | {"outer_lr": 0.7, "outer_momentum": 0.9}
SITES = LOCAL | {"groups": {"pair": [0, 2]}, "sites": ["pair"]}


def plain_local_sgd(strategy, sites, batches):
    """Returns the average at the end; torch's own SGD takes the outer step."""
    agreed, world = Net(), sum(map(len, sites))
    rate, beta = strategy.get("outer_lr", 1), strategy.get("outer_momentum", 0)
    outer = torch.optim.SGD(agreed.parameters(), lr=rate, momentum=beta, nesterov=beta > 0)
    models = [copy.deepcopy(agreed) for _ in sites]
    optimizers = [adamw(model.parameters()) for model in models]

    def average():
        return {
            n: sum(weights(m)[n] * len(s) for m, s in zip(models, sites, strict=True)) / world for n in weights(agreed)
        }

    for step in range(batches):
        for site, model, optimizer in zip(sites, models, optimizers, strict=True):
            optimizer.zero_grad()
            (sum(model.loss(batch(step * world + rank)) for rank in site) / len(site)).backward()
            optimizer.step()
        if (step + 1) % strategy["sync_every"] == 0:
            for name, param in agreed.named_parameters():
                param.grad = param.detach() - average()[name]
            outer.step()
            for model in models:
                model.load_state_dict(agreed.state_dict())
    return average()


class Observed(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("constant", torch.tensor([0.1, -torch.inf, torch.finfo().min]), persistent=False)

    def validation_step(self, *_):
        self.validated = weights(self)
        self.trainer.save_checkpoint("validated.ckpt")

    def on_train_batch_end(self, *_):
        self.trainer.save_checkpoint(f"{self.global_step}.ckpt")


def train_local(strategy):
    module = Observed()
    fit(module, strategy, batches=8, validate=True, val_check_interval=5)
    assert module.constant.equal(Observed().constant)
    return module.validated, weights(module)


@pytest.mark.parametrize(
    ("strategy", "sites"),
    [pytest.param(LOCAL, [[0], [1], [2]], marks=pytest.mark.slow), (DILOCO, [[0], [1]]), (SITES, [[0, 2], [1]])],
)
def test_local_sgd_validates_saves_and_ends_with_the_average(strategy, sites, backend):
    for validated, final in run_ranks(train_local, sum(map(len, sites)), strategy, backend=backend):
        assert_close(validated, plain_local_sgd(strategy, sites, 5))
        assert_close(final, plain_local_sgd(strategy, sites, 8))
    for name, step in [("validated", 5), (3, 3), (4, 4)]:
        assert_close(torch.load(f"{name}.ckpt", "cpu")["state_dict"], plain_local_sgd(strategy, sites, step))


def test_averaging_plain_sgd_after_every_step_is_exact():
    module = Net(torch.optim.SGD)
    plain_loop(module, 2)

    def train():
        module = Net(torch.optim.SGD)
        fit(module, {"grad_sync": "local_sgd", "sync_every": 1})
        return weights(module)

    assert_close(run_ranks(train, 2)[1], weights(module))


def stop_and_resume(strategy, steps, resume):
    module = Net(momentum)
    trainer = fit(module, strategy, batches=2, max_epochs=steps // 2, ckpt_path=resume)
    trainer.save_checkpoint(f"{steps}.ckpt")
    return weights(module)


@pytest.mark.parametrize(
    "strategy",
    [
        DILOCO,
        {"compression": "powersgd"},
        *(pytest.param(s, marks=pytest.mark.slow) for s in (SITES, {"compression": "bf16"})),
    ],
    ids=str,
)
def test_lossy_modes_resume_exactly(strategy):
    stops = [(10, None), (4, None), (6, "4.ckpt"), (10, "6.ckpt")]
    results = run_ranks(lambda: [stop_and_resume(strategy, *stop) for stop in stops], 3)
    for whole, _, _, resumed in results:
        assert_close(resumed, whole, 0)
    if "sites" not in strategy:
        first, second = run_ranks(stop_and_resume, 2, strategy, 8, "4.ckpt")
        assert_close(first, second, 0)
        assert 0 < largest_difference(first, results[0][1]) < 0.5


class Teacher(Net):
    """Its frozen layer follows a trained one, as the target of BYOL does."""

    def on_train_batch_end(self, *_):
        self.frozen.weight.data.lerp_(self.middle.weight.data, 0.5)


def test_local_sgd_averages_and_resumes_weights_that_user_code_moves():
    def train(epochs, resume=None, callbacks=()):
        module = Teacher(momentum)
        trainer = fit(module, DILOCO, batches=2, max_epochs=epochs, ckpt_path=resume, callbacks=list(callbacks))
        trainer.save_checkpoint(f"{epochs}.ckpt")
        return weights(module)

    def runs():
        resumed = [train(4), train(1), train(2, "1.ckpt"), train(3, "2.ckpt"), train(4, "3.ckpt")]
        return [*resumed, train(2, None, [optional_averaging()])]

    first, second = launch(runs, 2)
    assert (first.code, second.code) == (0, 0), first.output
    assert_close(first.value, second.value, 0)
    assert_close(first.value[4], first.value[0], 0)


def test_frozen_weights_whose_elements_are_swapped_count_as_moved():
    def run():
        dist.init_process_group("gloo")
        tensors = {"same": torch.ones(3), "swapped": torch.tensor([1.0, 2.0]).roll(dist.get_rank())}
        return list(differing(tensors, Communicator(dist.group.WORLD), torch.device("cpu"), "test"))

    assert run_ranks(run, 2) == [["swapped"]] * 2


def test_overlapping_sites_are_refused():
    strategy = LOCAL | {"groups": {"a": [0, 1], "b": [1]}, "sites": ["a", "b"]}
    outcomes = launch(fit, 2, Net(), strategy)
    assert all(outcome.code for outcome in outcomes)
    assert "these groups overlap" in outcomes[0].output + outcomes[1].output

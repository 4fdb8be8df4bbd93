"""Every optimizer of torch, and users' own, against one process."""

import inspect
from functools import partial

import pytest
import torch
from torch import optim

from lightning_coll import collectives
from lightning_coll.engines.parallel.sharded_state import is_sharded
from tests.harness import launch, run_ranks
from tests.parallel import core
from tests.parallel.models import MODES, Net, assert_close, batch, fit, fit_alone, weights
from tests.parallel.parity import assert_parity


class Normalised(optim.SGD):
    """Looks at whole tensors, so a shard would give another result."""

    def step(self, closure):
        loss = closure()
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    param.grad = param.grad / param.grad.norm() * loss
        super().step()
        return loss


class Subclass(optim.Adam):
    def step(self, closure=None):
        return super().step(closure)


def build(kind, options, params):
    params = [param for param in params if kind is not optim.Muon or param.dim() == 2]
    if kind is optim.LBFGS:
        return kind(params, max_iter=3, line_search_fn="strong_wolfe")
    return kind([{"params": params[:3], "lr": 0.02}, {"params": params[3:]}], lr=0.01, **options)


def variants():
    kinds = [kind for kind in vars(optim).values() if inspect.isclass(kind) and issubclass(kind, optim.Optimizer)]
    for kind in [kind for kind in kinds if kind not in (optim.Optimizer, optim.SparseAdam)]:
        yield kind, {}
        yield from ((kind, {flag: True}) for flag in ("foreach", "fused") if flag in inspect.signature(kind).parameters)
    yield from [
        (optim.Adam, {"amsgrad": True, "maximize": True}),
        (optim.SGD, {"momentum": 0.9, "nesterov": True, "foreach": True}),
        (optim.SGD, {"momentum": 0.9, "fused": True}),
        (optim.Adagrad, {"initial_accumulator_value": 0.3, "lr_decay": 0.1}),
        (optim.RMSprop, {"centered": True, "momentum": 0.5}),
        (Normalised, {}),
        (Subclass, {}),
    ]


class Scheduled(Net):
    def loss(self, batch):
        return super().loss((*batch[:2], batch[2] * 5 + 1))  # fused SGD refuses a parameter that starts late

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [{"scheduler": optim.lr_scheduler.ExponentialLR(optimizer, 0.8), "interval": "step"}]


def alone(module):
    optimizer = module.make_optimizer(module.parameters())

    def closure():
        optimizer.zero_grad()
        loss = (module.loss(batch(2 * step)) + module.loss(batch(2 * step + 1))) / 2
        loss.backward()
        return loss

    for step in range(3):  # noqa: B007
        optimizer.step(closure)
    return weights(module)


def test_every_optimizer_matches_one_process():
    cases = [(kind, options, mode) for kind, options in variants() for mode in MODES]

    def train(kind, options, mode):
        module = Scheduled(partial(build, kind, options))
        parallel = core.train(module, {"grad_sync": mode, "elementwise_optimizers": ["Subclass"]}, 3)
        return weights(module), is_sharded(parallel.optimizers[0])

    first, second = core.on_ranks(lambda: [train(*case) for case in cases], 2)
    assert len(cases) > 60
    for (kind, options, mode), (result, sharded), (twin, _) in zip(cases, first, second, strict=True):
        assert_close(result, alone(Scheduled(partial(build, kind, options))), case=(kind, options, mode))
        assert_close(result, twin, 0, (kind, options, mode))
        assert sharded == (mode == "reduce_scatter" and kind not in (optim.LBFGS, Normalised))


def test_closures_and_schedulers_work_in_a_trainer():
    def scenario(fit):
        modules = [Scheduled(partial(build, kind, {})) for kind in (optim.LBFGS, Normalised, Subclass)]
        for module in modules:
            fit(module, batches=3)
        return list(map(weights, modules))

    assert_parity(scenario, strategies=[{"grad_sync": mode, "elementwise_optimizers": [Subclass]} for mode in MODES])


def test_a_replicated_optimizer_gets_one_log_line():
    outcomes = launch(lambda: fit(Net(Subclass), {"grad_sync": "reduce_scatter"}) and None, 2)
    assert [outcome.code for outcome in outcomes] == [0, 0]
    assert [outcome.output.count("Subclass runs replicated") for outcome in outcomes] == [1, 0]


class Keeper(Net):
    def configure_optimizers(self):
        self.kept = getattr(self, "kept", None) or super().configure_optimizers()
        return self.kept


def fit_twice(first, second):
    module = Keeper()
    first(module)
    second(module)
    return weights(module)


@pytest.mark.parametrize("second", [{"grad_sync": "reduce_scatter", "bucket_mb": 1}, {"grad_sync": "all_reduce"}])
def test_an_optimizer_may_serve_a_second_fit(second):
    (expected,) = run_ranks(fit_twice, 1, *[partial(fit_alone, world=3)] * 2)
    sharded = partial(fit, strategy={"grad_sync": "reduce_scatter"})
    for result in run_ranks(fit_twice, 3, sharded, partial(fit, strategy=second)):
        assert_close(result, expected)


class Nesting(optim.SGD):
    """Elementwise, but keeps its last two gradients under one name."""

    def __init__(self, params, join):
        super().__init__(params, lr=0.1)
        self.join = join

    def step(self, closure):
        loss = super().step(closure)
        for param in self.param_groups[0]["params"]:
            if param.grad is not None:
                self.state[param]["history"] = self.join([param.grad.clone(), param.grad.clone()])
        return loss


@pytest.mark.parametrize("join", [list, torch.stack])
def test_state_that_no_checkpoint_could_join_is_refused_at_the_first_step(join):
    def train():
        options = {"grad_sync": "reduce_scatter", "elementwise_optimizers": ["Nesting"]}
        core.train(Net(partial(Nesting, join=join)), options, 1)

    outcomes = launch(lambda: collectives.init("gloo", timeout_s=20) and train(), 2)
    assert "Nesting keeps several values per element under 'history'" in outcomes[0].output

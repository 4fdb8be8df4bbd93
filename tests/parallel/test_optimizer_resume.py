"""The optimizer's side of an exact resume."""

from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.plugins import MixedPrecision
from torch import optim

from lightning_coll.engines.parallel.state_dtypes import keeping_dtypes
from tests.harness import run_ranks
from tests.parallel.models import Net, assert_close, batch, fit, momentum, weights
from tests.parallel.test_optimizers import build, variants
from tests.versions import needs_averaging, optional_averaging


class Wrapper(optim.Optimizer):
    """Has its own layout of state, and none of torch's hooks."""

    def __init__(self, params):
        self.inner, self.count = optim.NAdam(params), 0

    state = property(lambda self: self.inner.state)
    defaults = property(lambda self: self.inner.defaults)
    param_groups = property(lambda self: self.inner.param_groups)

    def step(self, closure=None):
        self.count += 1
        return self.inner.step(closure)

    def zero_grad(self, set_to_none=True):
        self.inner.zero_grad(set_to_none)

    def state_dict(self):
        return {"state": [self.count, self.inner.state_dict()]}

    def load_state_dict(self, saved):
        self.count = saved["state"][0]
        self.inner.load_state_dict(saved["state"][1])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_every_optimizer_loads_the_state_that_it_saved(dtype):
    def step(optimizer):
        optimizer.zero_grad()
        loss = module.loss((*batch(1)[:2], torch.ones(3)))
        loss.backward()
        return loss

    for make in [Wrapper, *(partial(build, kind, options) for kind, options in variants())]:
        module = Net().to(dtype)
        first, second = make(module.parameters()), make(module.parameters())
        first.step(partial(step, first))
        with keeping_dtypes(second):
            second.load_state_dict(first.state_dict())
        torch.testing.assert_close(
            list(second.state.values()), list(first.state.values()), rtol=0, atol=0, equal_nan=True
        )


class Dense(Net):
    """Uses every parameter in every step."""

    def __init__(self, optimizer):
        super().__init__(optimizer)
        del self.unused

    def loss(self, batch):
        return super().loss((*batch[:2], batch[2] * 5 + 1))


def scaled():
    return {"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 2.0**20, growth_interval=3))]}


SHARDED = {"grad_sync": "reduce_scatter"}
LOCAL = {"grad_sync": "local_sgd", "sync_every": 3}
CASES = {
    "NAdam": (optim.NAdam, SHARDED, lambda: {"precision": "bf16-true"}),
    "ASGD": (optim.ASGD, {}, lambda: {"precision": "bf16-true"}),
    "LBFGS": (partial(optim.LBFGS, max_iter=2, lr=0.1), {}, lambda: {"precision": "bf16-true"}),
    "wrapper": (Wrapper, SHARDED | {"elementwise_optimizers": [Wrapper]}, lambda: {"precision": "bf16-true"}),
    "scaler": (partial(optim.AdamW, fused=True), SHARDED, scaled),
    "torch_ddp": (momentum, {"grad_sync": "torch_ddp", "find_unused_parameters": False}, dict),
    "EMA": (momentum, LOCAL, lambda: {"callbacks": [optional_averaging()]}),
    "SWA": (momentum, LOCAL, lambda: {"callbacks": [StochasticWeightAveraging(0.01, 1, 2, device=None)]}),
}


def whole_and_resumed(name):
    optimizer, strategy, make_options = CASES[name]
    digests = []
    for resume in (None, f"{name}/epoch=1.ckpt"):
        module, options = Dense(optimizer).float(), make_options()
        saving = [] if resume else [ModelCheckpoint(name, "{epoch}", save_top_k=-1)]
        options["callbacks"] = options.get("callbacks", []) + saving
        trainer = fit(module, strategy, batches=2, max_epochs=4 if name == "SWA" else 3, ckpt_path=resume, **options)
        digests.append(trainer.strategy.state_digest())
    return digests


def test_a_resumed_run_has_the_digest_of_an_unbroken_one():
    results = run_ranks(lambda: {name: whole_and_resumed(name) for name in CASES}, 3)[0]
    assert [name for name, (whole, resumed) in results.items() if whole != resumed] == []


class Validated(Net):
    def validation_step(self, *_):
        self.validated = weights(self)

    def on_train_batch_end(self, *_):
        self.path = [*getattr(self, "path", []), weights(self)]


@needs_averaging
def test_under_local_sgd_a_moving_average_is_that_of_all_ranks():
    def train():
        module, callbacks = Validated(), [optional_averaging(), ModelCheckpoint(".", "end")]
        fit(module, LOCAL, batches=4, validate=True, callbacks=callbacks)
        return module.path, module.validated, weights(module)

    results = run_ranks(train, 2)
    points = [point for path, _, _ in results for point in path]
    mean = {name: sum(point[name] for point in points) / len(points) for name in points[0]}
    assert_close(torch.load("end.ckpt")["state_dict"], mean)
    for _, validated, final in results:
        assert_close([validated, final], [mean, mean])

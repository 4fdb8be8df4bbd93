"""An optimizer whose step is under ``torch.compile``."""

import pytest
import torch

from tests.fabric import kit
from tests.harness import run_ranks
from tests.parallel.models import Net, assert_close, fit, momentum, weights
from tests.parallel.whole_optimizers import WHOLE, muon


class Compiling(Net):
    def __init__(self, kind, where):
        super().__init__(kind)
        self.where, self.graphs, self.automatic_optimization = where, 0, where == "method"
        self.requires_grad_(False)
        self.first.weight.requires_grad_()
        self.last.weight.requires_grad_()

    def compiled(self, function):
        def count(graph, _):
            self.graphs += 1
            return graph

        return torch.compile(function, backend=count)

    def configure_optimizers(self):
        optimizer = self.make_optimizer([self.first.weight, self.last.weight])
        if self.where == "method":
            optimizer.step = self.compiled(optimizer.step)
        elif self.where:
            self.take_step = self.compiled(lambda optimizer: optimizer.step())
        return optimizer

    def take_step(self, optimizer):
        optimizer.step()

    def training_step(self, batch, _):
        if self.automatic_optimization:
            return self.loss(batch)
        optimizer = self.optimizers(use_pl_optimizer=self.where != "bare")
        optimizer.zero_grad()
        self.manual_backward(self.loss(batch))
        return self.take_step(optimizer)


MASTERS = {"master_weights": True}


@pytest.mark.slow
@pytest.mark.parametrize("where", ["method", "bare", "wrapped"])
def test_a_compiled_step_trains_as_a_plain_one(where):
    def train(kind, options, where):
        torch._dynamo.reset()
        module, more = Compiling(kind, where), {"precision": "bf16-true"} if "master_weights" in options else {}
        fit(module.float() if more else module, options, 3, **more)
        assert bool(module.graphs) == bool(where)
        return weights(module)

    def check():
        for kind, options in [(muon, WHOLE), (momentum, MASTERS), (momentum, WHOLE | MASTERS)]:
            assert_close(train(kind, options, where), train(kind, options, None), case=(kind, options))

    run_ranks(check, 2, timeout=240)


@pytest.mark.slow
def test_the_same_under_fabric():
    def train(options, compile):
        fabric, model = kit.make_fabric(options), kit.net(0)
        model, optimizer = fabric.setup(model, muon(model.parameters()))
        step = compile(lambda: optimizer.step())
        for index in range(3):
            fabric.backward(model(kit.batch(fabric, index)).square().mean())
            step()
            optimizer.zero_grad()
        return kit.weights(model)

    run_ranks(
        lambda: assert_close(train(WHOLE, torch.compile(backend="eager")), train(None, lambda f: f)), 2, timeout=240
    )

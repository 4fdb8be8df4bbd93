"""Classes in ``whole_tensor_optimizers`` that do more than update each tensor by itself."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from lightning_coll import ConfigError
from tests.parallel import core
from tests.parallel.models import Net, assert_close, plain_loop, weights


def declared(kind):
    return {"grad_sync": "reduce_scatter", "whole_tensor_optimizers": [kind.__name__]}


class Squares(Net):
    def __init__(self, optimizer):
        super().__init__(optimizer)
        self.requires_grad_(False)
        self.body = nn.Sequential(*(nn.Linear(10, 10, bias=False) for _ in range(4))).double()

    def loss(self, batch):
        return (self.body(batch[0].to(self.device)) - batch[1].to(self.device)).square().mean()


class Dealing(torch.optim.Optimizer):
    """Deals out the tensors itself, and gathers the results, as distributed Muons do."""

    def __init__(self, params):
        super().__init__([param for param in params if param.requires_grad], {})

    @torch.no_grad()
    def step(self, closure):
        with torch.enable_grad():
            closure()
        params, rank, world = self.param_groups[0]["params"], dist.get_rank(), dist.get_world_size()
        for first in range(0, len(params), world):
            own = params[first + rank]
            dist.all_gather(params[first : first + world], own - 0.1 * own.grad)


def test_a_class_that_communicates_is_refused_and_works_undeclared(backend):
    def train():
        with pytest.raises(ConfigError, match=r"Dealing communicates in its step at .*\.py.*out of whole_tensor_opt"):
            core.train(Squares(Dealing), declared(Dealing), 1)
        core.train(module := Squares(Dealing), {"grad_sync": "reduce_scatter"}, 2)
        return weights(module)

    plain_loop(module := Squares(lambda params: torch.optim.SGD(params, 0.1)), 2, 2)
    assert_close(core.on_ranks(train, 2, backend=backend), [weights(module)] * 2)


class Listing(torch.optim.Optimizer):
    """Keeps a list beside each group's parameters. The last group has as many of those as betas."""

    def __init__(self, params):
        params = [param for param in params if param.requires_grad]
        groups = [
            {"params": part, "names": ["a" * n for n, _ in enumerate(part, 1)]} for part in (params[2:], params[:2])
        ]
        groups[0]["scales"] = tuple(range(1, len(params) - 1))
        super().__init__(groups, {"betas": [0.01, 0.02]})

    def step(self, closure=None):
        if closure:
            closure()
        for group in self.param_groups:
            for n, param in enumerate(group["params"]):
                scale = len(group["names"][n]) / (group["scales"][n] if "scales" in group else 1)
                if param.grad is not None:
                    param.data -= sum(group["betas"]) * scale * param.grad


def test_lists_beside_the_parameters_stay_in_line_with_them():
    def train():
        (optimizer,) = core.train(module := Net(Listing), declared(Listing), 2).optimizers
        return weights(module), optimizer.state_dict()["param_groups"]

    optimizer, _ = plain_loop(module := Net(Listing), 2, 2)
    for result, groups in core.on_ranks(train, 2):
        assert_close(result, weights(module))
        assert groups == optimizer.state_dict()["param_groups"]


class Twice(torch.optim.SGD):
    """Looks at the gradient again after a first move, as sharpness-aware optimizers do."""

    def step(self, closure):
        super().step(closure)
        return super().step(closure)


def test_a_second_call_of_the_closure_is_refused():
    def train():
        with pytest.raises(ConfigError, match="Twice calls its closure again"):
            core.train(Net(Twice), declared(Twice), 1)

    core.on_ranks(train, 2)

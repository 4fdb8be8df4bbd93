"""Less common habits of Fabric loops, each against stock ``ddp`` with its default arguments."""

import pytest
import torch
from torch import nn

from tests.fabric.kit import batch, make_fabric, net, sgd, weights
from tests.harness import run_ranks

SHARDED = {"grad_sync": "reduce_scatter"}
MODES = [{}, {**SHARDED, "overlap_param_gather": True}]


def train(fabric, model, optimizer, steps=range(2)):
    for step in steps:
        fabric.backward(model(batch(fabric, step)).float().square().mean())
        norm = fabric.clip_gradients(model, optimizer, max_norm=0.1)
        optimizer.step()
        optimizer.zero_grad()
    return torch.cat([weights(model), norm.view(1)])


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = net(0)

    def forward(self, x):
        return torch.distributions.Normal(self.mean(x), 1.0)


def output_of_an_unknown_class(fabric):
    model, optimizer = fabric.setup(model := Policy(), sgd(model))
    for step in range(3):
        for micro in range(2):
            with fabric.no_backward_sync(model, enabled=micro == 0):
                (-model(x := batch(fabric, 2 * step + micro)).log_prob(x).mean()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


def one_optimizer_of_two_is_set_up(fabric):
    critic, _optimizer = fabric.setup(critic := net(1), sgd(critic))
    optimizer = sgd(maker := fabric.setup(net(0)))
    for step in range(2):
        optimizer.zero_grad()
        with fabric.no_backward_sync(critic):
            fabric.backward(critic(maker(batch(fabric, step))).square().mean())
        optimizer.step()
    return weights(maker)


def tensors_of_each_rank(fabric):
    """What belongs to no model that was set up stays each rank's own."""
    results = []
    for is_late in (False, True):
        model, codes = net(0), nn.Parameter(batch(fabric, 0))
        optimizer = sgd(model)
        if not is_late:
            optimizer.add_param_group({"params": [codes]})
        model, optimizer = fabric.setup(model, optimizer)
        for step in range(3):
            fabric.backward(model(codes if step or not is_late else codes.detach()).square().mean())
            if is_late and step == 1:
                optimizer.add_param_group({"params": [codes]})
            norm = fabric.clip_gradients(model, optimizer, max_norm=100)
            optimizer.step()
            optimizer.zero_grad()
            results += [norm.view(1), codes.detach().flatten().clone()]
        del model, optimizer
    return torch.cat(results)


def barriers_of_different_names(fabric):
    fabric.barrier("prepared" if fabric.is_global_zero else "waiting")
    return torch.zeros(1)


def optimizers_saved_in_a_list(fabric):
    model, optimizer = fabric.setup(model := net(0), sgd(model))
    train(fabric, model, optimizer)
    fabric.save("nested.ckpt", {"optimizers": [optimizer]})
    (saved,) = torch.load("nested.ckpt", weights_only=False)["optimizers"]
    momenta = [saved.state[param]["momentum_buffer"].flatten() for param in saved.param_groups[0]["params"]]
    return torch.cat([*momenta, train(fabric, model, optimizer)])


def probe_on_rank_zero(fabric):
    model, optimizer = fabric.setup(model := net(0), sgd(model))
    train(fabric, model, optimizer)
    if fabric.is_global_zero:
        fabric.backward(net(3)(batch(fabric, 0)).sum())
    fabric.barrier()
    return train(fabric, model, optimizer)


def compare(loop):
    expected = loop(make_fabric(None, finds_unused=False))
    for options in MODES:
        found = loop(make_fabric(options))
        torch.testing.assert_close(found, expected, msg=lambda text: f"{options} {text}")  # noqa: B023


LOOPS = [
    output_of_an_unknown_class,
    one_optimizer_of_two_is_set_up,
    tensors_of_each_rank,
    barriers_of_different_names,
    optimizers_saved_in_a_list,
    probe_on_rank_zero,
]


@pytest.mark.parametrize("loop", LOOPS)
def test_habits_match_ddp(loop):
    run_ranks(compare, 2, loop, timeout=60)

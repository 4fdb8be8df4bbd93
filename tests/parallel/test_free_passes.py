"""Backward passes of a loop of the user's own: over one model of two, in unequal numbers, and those that raise."""

import pytest
import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge

from lightning_coll.comm.backend import Communicator
from lightning_coll.engines.parallel import buckets
from lightning_coll.errors import RankMismatchError
from tests.fabric.kit import make_fabric, sgd, weights
from tests.harness import run_ranks
from tests.parallel.models import assert_close

SHARDED = {"grad_sync": "reduce_scatter"}


def deep(seed, bias=True):
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Linear(32, 32, bias) for _ in range(4))).double()


def rows(step, *ranks):
    generators = [torch.Generator().manual_seed(10 * step + rank) for rank in ranks]
    return torch.cat([torch.randn(3, 32, generator=generator, dtype=torch.float64) for generator in generators])


def set_up(options, *models):
    buckets._SMALL_TENSOR, buckets._LARGE_TENSOR = 1, 100
    fabric = make_fabric({"bucket_mb": 0.02} | options)
    return fabric, *(fabric.setup(model, sgd(model)) for model in models)


class Hidden(torch.autograd.Function):
    """Runs a pass of its own through ``model``, which the outer graph does not show."""

    @staticmethod
    def forward(context, model, x):
        context.model, context.x = model, x
        return model(x)

    @staticmethod
    def backward(context, gradient):
        with torch.enable_grad():
            context.model(context.x.detach()).backward(gradient)
        return None, None


def train_two(first, second, backward, *ranks):
    """Returns the weights, the last gradients, and each pass's bytes."""
    (maker, maker_optimizer), (judge, judge_optimizer), sent = first, second, []
    layers = getattr(maker, "module", maker)
    for step in range(3):
        judge_optimizer.zero_grad()
        maker_optimizer.zero_grad()
        x, before = rows(step, *ranks), Communicator.total_bytes_sent
        backward(judge(maker(x).detach()).square().mean())
        sent.append(Communicator.total_bytes_sent - before)
        assert all(param.grad is None for param in maker.parameters())
        judge_optimizer.step()
        made = Hidden.apply(layers, x.requires_grad_()) if step == 2 else maker(x)
        before = Communicator.total_bytes_sent
        backward(judge(made).square().mean())
        sent.append(Communicator.total_bytes_sent - before)
        gradients = [param.grad.clone() for param in maker.parameters()] if step == 2 else None
        maker_optimizer.step()
    return weights(maker, judge), gradients, sent


@pytest.mark.parametrize(("options", "tolerance"), [(SHARDED, 1e-9), ({"compression": "fp16"}, 1e-4)])
def test_a_pass_sends_only_the_models_that_it_reaches(options, tolerance, backend):
    def train():
        fabric, *pairs = set_up(options, deep(0), deep(1))
        return train_two(*pairs, fabric.backward, fabric.global_rank)

    results = run_ranks(train, 2, backend=backend)
    *expected, _ = train_two(*((model, sgd(model)) for model in (deep(0), deep(1))), torch.Tensor.backward, 0, 1)
    for *result, sent in results:
        assert_close(result, expected, tolerance)
        assert sent[2] == pytest.approx(sent[3] / 2, rel=0.05)


def test_a_model_that_one_rank_reaches_is_sent_by_all():
    def loss(first, second, step, rank):
        x = first(rows(step, rank))
        return (second(x) if step == rank else x).square().mean()

    def train():
        fabric, (first, one), (second, other) = set_up(SHARDED, deep(0), deep(1))
        for step in range(3):
            fabric.backward(loss(first, second, step, fabric.global_rank))
            for optimizer in one, other:
                optimizer.step()
                optimizer.zero_grad()
        return weights(first, second)

    results, models = run_ranks(train, 2), (deep(0), deep(1))
    optimizer = sgd(*models)
    for step in range(3):
        (sum(loss(*models, step, rank) for rank in range(2)) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_close(results, [weights(*models)] * 2)


def test_one_rank_alone_may_accumulate():
    def train():
        fabric, (model, optimizer) = set_up({}, deep(0))
        for step in range(2):
            optimizer.zero_grad()
            if step and fabric.global_rank:
                with fabric.no_backward_sync(model):
                    fabric.backward(model(rows(step, 2)).sum())
            fabric.backward(model(rows(step, fabric.global_rank)).sum())
        return [param.grad for param in model.parameters()]

    results, model = run_ranks(train, 2, timeout=20), deep(0)
    (model(rows(1, 0, 1, 2)).sum() / 2).backward()
    assert_close(results, [[param.grad for param in model.parameters()]] * 2)


def fail_in_backward(fabric, model, layer):
    loss = model(rows(9, fabric.global_rank)).sum()
    with model.module[layer].weight.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        fabric.backward(loss)


@pytest.mark.parametrize(("options", "tolerance"), [({}, 1e-9), (SHARDED, 1e-9), ({"compression": "fp16"}, 1e-4)])
def test_nothing_is_left_of_a_pass_that_raised_and_was_cleared(options, tolerance, backend):
    def train():
        fabric, (model, optimizer) = set_up(options, deep(0))
        for step in range(4):
            if step:
                fail_in_backward(fabric, model, step - 1)
            optimizer.zero_grad()
            fabric.backward(model(rows(step, fabric.global_rank)).square().mean())
            optimizer.step()
            optimizer.zero_grad()
        return weights(model)

    results, model = run_ranks(train, 2, backend=backend), deep(0)
    optimizer = sgd(model)
    for step in range(4):
        optimizer.zero_grad()
        model(rows(step, 0, 1)).square().mean().backward()
        optimizer.step()
    assert_close(results, [weights(model)] * 2, tolerance)


def test_a_pass_that_raised_on_one_rank_after_it_had_sent_buckets_is_refused():
    def train():
        fabric, (model, _) = set_up({"bucket_mb": 0.009}, deep(0, bias=False))  # buckets that all look alike
        fabric.backward(model(rows(0, 0)).sum())
        if fabric.global_rank:
            fail_in_backward(fabric, model, 1)
        with pytest.raises(RankMismatchError, match="raised on some ranks"):
            fabric.backward(model(rows(1, 0)).sum())

    run_ranks(train, 2, timeout=20)


@pytest.mark.parametrize("kind", ["node", "module"])
def test_a_hook_finds_a_large_gradient_on_its_parameter(kind):
    def train():
        fabric, (model, optimizer) = set_up({"bucket_mb": 25}, deep(0))
        layer, seen = model.module[2], []
        for step in range(2):
            if step:
                node = get_gradient_edge(layer.weight).node
                register = node.register_hook if kind == "node" else layer.register_full_backward_hook
                register(lambda *_: seen.append(layer.weight.grad.mul_(2).clone()))
            optimizer.zero_grad()
            fabric.backward(model(rows(0, fabric.global_rank)).sum())
        return seen[0], layer.weight.grad

    (first, mean), (second, _) = run_ranks(train, 2)
    model = deep(0)
    model(rows(0, 0, 1)).sum().backward()
    assert_close([(first + second) / 2, mean], [model[2].weight.grad] * 2)

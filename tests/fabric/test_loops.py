"""The habits of Fabric loops give the weights that stock ``ddp`` gives, in every mode."""

import copy
import gc
import weakref

import pytest
import torch
from lightning.fabric.plugins import MixedPrecision

from lightning_coll import CollError
from lightning_coll.engines.parallel.placeholder import Placeholder
from lightning_coll.engines.parallel.sharded_state import is_sharded
from tests.fabric.kit import batch, make_fabric, net, sgd, weights
from tests.harness import run_ranks

SHARDED = {"grad_sync": "reduce_scatter"}
MODES = [
    {},
    SHARDED,
    {**SHARDED, "shard_gradients": False, "overlap_param_gather": True},
    {"grad_sync": "torch_ddp"},
]


def accumulate(fabric, model, optimizer, clip, steps=range(3), backward=None, zero=None):
    seen = []
    for step in steps:
        for micro in range(2):
            with fabric.no_backward_sync(model, enabled=micro == 0):
                (backward or fabric.backward)(model(batch(fabric, 2 * step + micro)).square().mean())
        seen.append(clip())
        optimizer.step()
        (zero or optimizer.zero_grad)()
    return torch.cat([weights(model), *(norm.view(1) for norm in seen if norm is not None)])


def pretrain(fabric):
    with fabric.init_module():
        model = net(fabric.global_rank)
    model = fabric.setup(model)
    optimizer = fabric.setup_optimizers(sgd(model))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    results = []
    for step in range(3):
        clip = lambda: fabric.clip_gradients(model, optimizer, max_norm=0.1)  # noqa: E731
        results.append(accumulate(fabric, model, optimizer, clip, [step]))
        scheduler.step()
        with torch.no_grad():
            results.append(fabric.all_reduce(model(batch(fabric, 9)).mean()).view(1))
    return torch.cat(results)


def other_clips(fabric):
    model, optimizer = fabric.setup(model := net(0), sgd(model))
    clips = [
        lambda: fabric.clip_gradients(model, optimizer, clip_val=0.01),
        lambda: fabric.clip_gradients(model, optimizer, max_norm=0.01, norm_type="inf"),
        lambda: torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1),
        lambda: None,
    ]
    zeros = [model.zero_grad, lambda: optimizer.zero_grad(set_to_none=False), None, lambda: None]
    return torch.cat([accumulate(fabric, model, optimizer, c, zero=z) for c, z in zip(clips, zeros, strict=True)])


def backward_by_hand(fabric):
    model, optimizer = fabric.setup(model := net(0), raw := sgd(model))
    clip = lambda: torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)  # noqa: E731
    return torch.cat([accumulate(fabric, model, o, clip, backward=torch.Tensor.backward) for o in (optimizer, raw)])


def optimizer_never_set_up(fabric):
    model = fabric.setup(net(0))
    return accumulate(fabric, model, sgd(model), lambda: None)


def gan(fabric):
    maker, maker_optimizer = fabric.setup(maker := net(0), sgd(maker))
    critic, critic_optimizer = fabric.setup(critic := net(1, outputs=1), sgd(critic))
    for step in range(3):
        fake = maker(batch(fabric, step))
        critic.zero_grad()
        fabric.backward(critic(batch(fabric, step + 50)).mean())
        fabric.backward(-critic(point := fake.detach().requires_grad_()).mean())
        (slope,) = torch.autograd.grad((score := critic(point)).sum(), point, create_graph=True)
        fabric.backward(slope.square().mean() + 0 * score.sum())
        critic_optimizer.step()
        maker.zero_grad()
        with fabric.no_backward_sync(critic):
            fabric.backward(critic(fake).mean())
        torch.nn.utils.clip_grad_norm_(maker.parameters(), 0.1)
        maker_optimizer.step()
    return weights(maker, critic)


def one_optimizer_for_two_and_a_teacher(fabric):
    first, second, teacher = fabric.setup_module(net(0)), fabric.setup_module(net(1)), fabric.setup(net(2))
    optimizer = fabric.setup_optimizers(sgd(first, second))
    teacher.requires_grad_(False)
    for step in range(3):
        optimizer.param_groups[0]["lr"] = 0.1 / (1 + step)
        with torch.no_grad():
            target = teacher(batch(fabric, step))
        fabric.backward((second(first(batch(fabric, step))) - target).square().mean())
        fabric.clip_gradients(first, optimizer, max_norm=0.1)
        optimizer.step()
        optimizer.zero_grad()
    return weights(first, second)


def set_up_in_mid_step(fabric):
    model, optimizer = fabric.setup(model := net(0), sgd(model))
    return accumulate(fabric, model, optimizer, lambda: fabric.setup(net(1)) and None)


def closure(fabric):
    model, optimizer = fabric.setup(model := net(0), sgd(model))

    def evaluate():
        optimizer.zero_grad()
        fabric.backward(loss := model(batch(fabric, 0)).square().mean())
        return loss

    return torch.cat([optimizer.step(evaluate).detach().view(1), optimizer.step(evaluate).view(1), weights(model)])


def scaled(fabric):
    model, optimizer = fabric.setup(model := net(0), sgd(model))
    for step in range(4):
        overflows = step == 1 and fabric.global_rank == 1
        fabric.backward(model(batch(fabric, step)).square().mean())
        fabric.backward(model(batch(fabric, step)).mean() * (torch.inf if overflows else 1))
        if step != 2:
            fabric.clip_gradients(model, optimizer, max_norm=0.1, error_if_nonfinite=False)
        optimizer.step()
        optimizer.zero_grad()
    return torch.cat([weights(model), torch.tensor([fabric.strategy.precision.scaler.get_scale()])])


class ScaledFloat32(MixedPrecision):
    def __init__(self):
        super().__init__("16-mixed", "cpu", torch.amp.GradScaler("cpu"))

    def forward_context(self):
        return torch.autocast("cpu", enabled=False)

    def convert_input(self, data):
        return data


def compiled(fabric):
    results = []
    for before in (True, False):
        model = torch.compile(net(0), backend="eager") if before else net(0)
        model, optimizer = fabric.setup(model, sgd(model))
        model = model if before else torch.compile(model, backend="eager")
        results.append(accumulate(fabric, model, optimizer, lambda: None))
    return torch.cat(results)


def compare(loops, modes):
    found = {}
    for loop in loops:
        for options in [*modes, None]:
            fabric = make_fabric(options, plugins=[ScaledFloat32()] if loop is scaled else None)
            found[loop.__name__, str(options)] = loop(fabric).detach()
    return found


def check(loops, modes, backend="gloo"):
    for found in run_ranks(compare, 2, loops, modes, backend=backend):
        for (name, options), values in found.items():
            assert values.isfinite().all()
            torch.testing.assert_close(values, found[name, "None"], msg=lambda text: f"{name} {options} {text}")  # noqa: B023


def test_loops_match_ddp():
    loops = [pretrain, other_clips, backward_by_hand, optimizer_never_set_up, gan]
    check([*loops, one_optimizer_for_two_and_a_teacher, closure, scaled], MODES)


@pytest.mark.slow
def test_compiled_models_and_late_set_up_match_ddp():
    check([compiled, set_up_in_mid_step], MODES[:3])


def what_is_held():
    fabric = make_fabric({**SHARDED, "compression": "bf16", "deterministic": True, "num_threads": 2})
    assert torch.are_deterministic_algorithms_enabled() and torch.get_num_threads() == 2
    model, optimizer = fabric.setup(model := net(0), sgd(model))
    fabric.backward(model(batch(fabric, 0)).sum())
    fabric.clip_gradients(model, optimizer, max_norm=1)
    assert all(isinstance(param.grad, Placeholder) for param in model.parameters())
    optimizer.step()
    assert is_sharded(optimizer.optimizer)
    assert torch.equal(*fabric.all_gather(weights(model)))
    assert fabric.broadcast({"rank": fabric.global_rank}, src=1) == {"rank": 1}
    optimizer.zero_grad()
    with pytest.raises(CollError, match="a copy of a model"):
        copy.deepcopy(model)(batch(fabric, 0)).sum().backward()
    fabric.backward(model(batch(fabric, 0)).sum() * torch.nan)
    with pytest.raises(RuntimeError, match="non-finite"):
        fabric.clip_gradients(model, optimizer, max_norm=1)

    old = weakref.ref(next(model.parameters()))
    del model, optimizer
    fabric.setup(net(1))
    gc.collect()
    assert old() is None
    fabric.strategy.teardown()
    assert not torch.are_deterministic_algorithms_enabled() and torch.get_num_threads() == 1


def test_options_take_effect_and_dropped_models_are_freed(backend):
    run_ranks(what_is_held, 2, backend=backend)

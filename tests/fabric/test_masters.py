"""``master_weights=True`` in a loop of the user's own."""

import copy

import pytest
import torch
from lightning.fabric import Fabric

from lightning_coll.errors import ConfigError
from lightning_coll.fabric import CollStrategy
from tests.fabric.kit import make_fabric, net, sgd
from tests.harness import run_ranks


def loss(model, step, rank):
    inputs = torch.randn(5, 6, generator=torch.Generator().manual_seed(100 * step + rank))
    return model(inputs.bfloat16()).float().square().mean()


def with_float32_twin(steps):
    masters = net(0)
    model, optimizer = copy.deepcopy(masters).bfloat16(), sgd(masters)
    for step in range(steps):
        gradients = [torch.autograd.grad(loss(model, step, rank), list(model.parameters())) for rank in range(2)]
        for master, first, second in zip(masters.parameters(), *gradients, strict=True):
            master.grad = (first.float() + second.float()) / 2
        torch.nn.utils.clip_grad_norm_(masters.parameters(), 0.1)
        optimizer.step()
        model.load_state_dict(masters.state_dict())
    return masters.state_dict()


def test_masters_outlast_a_later_setup_and_a_resume_in_another_mode(tmp_path):
    def run(mode, seed, steps, resumes):
        fabric, model = make_fabric({"grad_sync": mode, "master_weights": True}, precision="bf16-true"), net(seed)
        model, optimizer = fabric.setup(model, sgd(model))
        if resumes:
            fabric.load(tmp_path / "a.ckpt", {"model": model, "optimizer": optimizer})
        for step in steps:
            optimizer.zero_grad()
            fabric.backward(loss(model, step, fabric.global_rank))
            fabric.clip_gradients(model, optimizer, max_norm=0.1)
            optimizer.step()
            fabric.setup(net(2))
        fabric.save(tmp_path / "a.ckpt", {"model": model, "optimizer": optimizer, "own": model.state_dict()})

    run_ranks(run, 2, "reduce_scatter", 0, range(2), False)
    run_ranks(run, 2, "all_reduce", 1, range(2, 4), True)
    saved = torch.load(tmp_path / "a.ckpt", weights_only=True)
    for key in ("model", "own"):
        torch.testing.assert_close(saved[key], with_float32_twin(4), rtol=0, atol=2e-7)


def test_other_precisions_are_refused():
    with pytest.raises(ConfigError, match="needs precision='bf16-true'"):
        Fabric(accelerator="cpu", devices=2, strategy=CollStrategy(master_weights=True), precision="bf16-mixed")

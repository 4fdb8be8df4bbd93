"""``strategy.reduce`` and ``self.all_gather`` on real ranks."""

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.data import DataLoader

from lightning_coll.errors import GroupError, RankMismatchError
from tests.harness import make_trainer, run_ranks
from tests.metrics.scripted import Scripted, line_of, numbers


def in_a_step(action, **options):
    """What ``action(module)`` returns in a validation step."""
    found = []
    model = Scripted(lambda module, *_: found.append(action(module)))
    make_trainer(options, use_distributed_sampler=False).validate(model, numbers(1), verbose=False)
    return found[0]


def reductions(module):
    reduce, rank = module.trainer.strategy.reduce, module.global_rank

    def own(*values, dtype=None):
        return torch.tensor(values[rank], dtype=dtype, device=module.device)

    count, value = own(5, 4, 4), own(1.0, 2.0, 6.0)
    strided = torch.arange(6.0, device=module.device) * (rank + 1)
    reduce(strided[::2], reduce_op="sum")
    pair = dist.new_group([0, 2])
    found = {
        "integer mean": reduce(count),
        "its input": count - own(5, 4, 4),
        "large": reduce(own(2**40, 2**40, 2**40 + 3), reduce_op=dist.ReduceOp.AVG),
        "flags": reduce(own(True, False, True), reduce_op="avg"),
        "same tensor": torch.tensor(reduce(value) is value),
        "in place": value,
        "strided": strided / own(*[[1, factor] * 3 for factor in (1, 2, 3)]),
        "half": reduce(own(30000, 30000, 30000, dtype=torch.float16)),
        "on the host": reduce(torch.tensor(rank), reduce_op="SUM"),
        "ops": torch.stack([reduce(own(2, 3, 4), None, op) for op in (None, "min", dist.ReduceOp.MAX, "product")]),
        "number": torch.tensor(reduce(3.5)),
        "complex": reduce(own(1j, 2j, 3 + 3j)),
    }
    with pytest.raises(ValueError, match="op='median'"):
        reduce(value, reduce_op="median")
    if rank == 1:
        with pytest.raises(GroupError, match="Rank 1"):
            reduce(count, pair)
    else:
        assert [reduce(count, group).item() for group in (pair, "ends")] == [4.5, 4.5]
        assert module.all_gather(count, pair).tolist() == [5, 4]
        with pytest.raises(RankMismatchError, match=r"rank 2: self.all_gather\(float32\[2\]\)(.|\n)*all_gather_v"):
            module.all_gather(torch.ones(rank), pair)
    return {name: result.tolist() for name, result in found.items()}


def test_reduce(backend):
    expected = {"integer mean": 13 / 3, "its input": 0, "large": 2**40 + 1, "flags": 2 / 3, "same tensor": True}
    expected |= {"in place": 3, "strided": [0, 1, 12, 3, 24, 5], "half": 30000, "on the host": 3, "number": 3.5}
    found = run_ranks(lambda: in_a_step(reductions, groups={"ends": [0, 2]}), 3, backend=backend)
    assert found == [{**expected, "complex": 1 + 2j, "ops": [9, 2, 4, 24]}] * 3


def gathers(module):
    rank = module.global_rank
    matrix = torch.arange(6, device=module.device).view(2, 3).T + rank
    data = {"number": rank, "flag": torch.tensor([rank == 1]), "short": matrix.short(), "none": torch.ones(0, 2)}
    found = {name: (list(value.shape), value.tolist()) for name, value in module.all_gather(data).items()}
    with pytest.raises(RankMismatchError) as shapes:
        module.all_gather(torch.ones(2 + rank, 3))
    with pytest.raises(RankMismatchError) as calls:
        module.trainer.strategy.barrier() if rank else module.all_gather(matrix)
    return found, str(shapes.value), str(calls.value)


def test_all_gather(backend):
    line = line_of(gathers, "2 + rank")
    for found, shapes, calls in run_ranks(in_a_step, 2, gathers, backend=backend):
        assert found["number"] == ([2], [0, 1])
        assert found["flag"] == ([2, 1], [[False], [True]])
        assert found["short"] == ([2, 3, 2], [[[0, 3], [1, 4], [2, 5]], [[1, 4], [2, 5], [3, 6]]])
        assert found["none"] == ([2, 0, 2], [[], []])
        assert f"rank 0: self.all_gather(float32[2, 3]) at {line}" in shapes
        assert f"rank 1: self.all_gather(float32[3, 3]) at {line}" in shapes
        assert "all_gather_v" in shapes
        assert "rank 1: barrier" in calls
        assert "all_gather_v" not in calls


SAMPLES = torch.arange(48.0, dtype=torch.float64).view(12, 4).sin()


class Contrastive(Scripted):
    def __init__(self, sync_grads):
        super().__init__()
        self.weight = torch.nn.Parameter(SAMPLES[:4, :3].clone())
        self.temperature = torch.nn.Parameter(torch.ones((), dtype=torch.float64))
        self.sync_grads = sync_grads

    def loss(self, own, everyone):
        return F.softplus(own @ everyone.T * self.temperature).square().mean()

    def training_step(self, batch, batch_idx):
        own = batch @ self.weight
        return self.loss(own, self.all_gather(own, sync_grads=self.sync_grads).flatten(0, 1))


CASES = [("all_reduce", True), ("reduce_scatter", True), ("all_reduce", False)]


def train_contrastive():
    weights = []
    for mode, sync_grads in CASES:
        model = Contrastive(sync_grads)
        trainer = make_trainer({"grad_sync": mode, "bucket_mb": 1e-5}, max_epochs=3, precision="64-true")
        trainer.fit(model, DataLoader(SAMPLES, batch_size=4))
        weights.append(model.weight.detach().cpu())
    return weights


def test_gradients_flow_through_all_gather_as_in_one_process(backend):
    by_rank = run_ranks(train_contrastive, 3, backend=backend)
    for position, (_, sync_grads) in enumerate(CASES):
        model = Contrastive(sync_grads)
        optimizer = model.configure_optimizers()
        for _ in range(3):
            optimizer.zero_grad()
            features = SAMPLES @ model.weight
            model.loss(features, features if sync_grads else features.detach()).backward()
            optimizer.step()
        for weights in by_rank:
            torch.testing.assert_close(weights[position], model.weight.detach(), rtol=1e-12, atol=1e-12)


class Lopsided(Contrastive):
    """Only rank 0 has a gradient that is ready before the gather's."""

    def training_step(self, batch, batch_idx):
        loss = self.all_gather(batch @ self.weight, sync_grads=True).sum()
        return loss * self.temperature if self.global_rank == 0 else loss


class Fails(Scripted):
    def validation_step(self, batch, batch_idx):
        raise ZeroDivisionError


class ReducesOnFailure(pl.Callback):
    def on_exception(self, trainer, module, exception):
        own = torch.tensor(trainer.global_rank + 1.0)
        self.found = trainer.strategy.reduce(own).item(), module.all_gather(own).tolist()


def fail():
    callback = ReducesOnFailure()
    with pytest.raises(ZeroDivisionError):
        make_trainer({"hang_timeout_s": None}, callbacks=[callback]).validate(Fails(), numbers(4))
    trainer = make_trainer({"bucket_mb": 1e-5, "hang_timeout_s": None}, max_epochs=3, precision="64-true")
    model = Lopsided(True)
    trainer.fit(model, DataLoader(SAMPLES[:8], batch_size=4))
    return callback.found, model.weight.detach()


def test_collectives_after_a_common_failure_and_no_mixing_with_gradient_buckets():
    model = Lopsided(True)
    optimizer = model.configure_optimizers()
    for _ in range(3):
        optimizer.zero_grad()
        ((SAMPLES[:8] @ model.weight).sum() * (model.temperature + 1) / 2).backward()
        optimizer.step()
    for found, weight in run_ranks(fail, 2):
        assert found == (1.5, [1.5, 1.5])
        torch.testing.assert_close(weight, model.weight.detach(), rtol=1e-12, atol=1e-12)

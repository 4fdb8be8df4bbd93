"""How evenly whole tensors spread an optimizer's state."""

import torch
from torch import nn, optim

from lightning_coll.engines.parallel.buckets import Buckets
from tests.parallel.whole_optimizers import Flagged, Marked


def tensors(count, *shape):
    return [nn.Parameter(torch.ones(shape)) for _ in range(count)]


def shares(optimizers, world):
    """Each rank's part of the state that a plain step makes."""
    buckets, sizes = Buckets(None, 0, world), torch.zeros(world)
    buckets.add(params := [p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]])
    for param in params:
        param.grad = torch.ones_like(param)
    for optimizer in optimizers:
        optimizer.step()
        buckets.keep_whole(optimizer)
    for optimizer in optimizers:
        for param, rank in buckets.owners_of(optimizer).items():
            sizes[rank] += sum(x.numel() for x in optimizer.state[param].values() if torch.is_tensor(x))
    return sizes / sizes.sum()


def test_several_optimizers_do_not_all_begin_with_one_rank():
    assert shares([optim.Muon(tensors(1, 4, 4)) for _ in range(6)], 3).max() < 0.34
    assert shares([optim.Muon(tensors(1, 8, 4) + tensors(3, 2, 2)) for _ in range(3)], 3).max() < 0.34
    assert shares([optim.Muon(tensors(1, 4, 4)), Flagged(tensors(1, 4, 4))], 2).max() == 0.5


def test_an_embedding_with_little_state_does_not_keep_its_owner_from_muon():
    assert shares([optim.Adafactor(tensors(1, 32, 32)), optim.Muon(tensors(12, 8, 8))], 3).max() < 0.4


def test_a_tensor_that_is_flagged_for_adam_counts_twice():
    for kind in (Flagged, Marked):  # to these, only a 2-D tensor is for Muon
        assert shares([kind(tensors(1, 1, 16, 16) + tensors(12, 8, 8))], 3).max() < 0.41

"""Dealing, packing and stand-ins, without a Trainer."""

import dataclasses
import random
from collections import UserDict, namedtuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.modules._functions import SyncBatchNorm as SyncFunction

from lightning_coll import collectives
from lightning_coll.engines.data.lending import find_spares
from lightning_coll.engines.data.parcel import Parcel, blank, copy_of, from_bytes
from lightning_coll.engines.metrics.stand_in import StandInLayers
from tests.data.kit import rank
from tests.harness import run_ranks


def spares_among(left, need, may_read_ahead=True):
    """``left`` has each rank's spare batches. Also gives the questions that were asked."""
    questions = []

    def ask(spares):
        questions.append(spares)
        return [place <= left[of] for of, place in spares]

    return find_spares(range(len(left)), need, ask, may_read_ahead), questions


@pytest.mark.parametrize("may_read_ahead", [True, False])
def test_spare_batches_are_taken_from_the_ranks_in_turn(may_read_ahead):
    draw = random.Random(0)
    for _ in range(200):
        left, need = [draw.choice([0, 0, 1, 2, 9]) for _ in range(draw.randint(1, 9))], draw.randint(1, 12)
        spares, questions = spares_among(left, need, may_read_ahead)
        assert spares == [(of, place) for place in range(1, 10) for of in range(len(left)) if place <= left[of]][:need]
        read = {(of, place) for question in questions for of, place in question if place <= left[of]}
        assert may_read_ahead or read == set(spares)


@pytest.mark.parametrize(
    ("left", "need", "most"), [([0] * 511, 1, 9), ([5] * 500, 12, 1), ([2000], 511, 1), ([0] * 255 + [2000], 256, 2)]
)
def test_a_round_on_512_ranks_takes_few_questions(left, need, most):
    spares, questions = spares_among(left, need)
    assert len(spares) == min(need, sum(left)) and len(questions) <= most


Pair = namedtuple("Pair", "text count")


@dataclasses.dataclass(frozen=True)
class Boxes:
    corners: np.ndarray


def mixed_batch():
    images = torch.rand(2, 3, 4, 4).bfloat16().contiguous(memory_format=torch.channels_last)
    row = torch.arange(10**6)[5:8]
    return UserDict(images=images, twice=[row, row], pair=Pair("secret", 7), boxes=Boxes(np.arange(4.0)), none=None)


@pytest.mark.parametrize("convey", [copy_of, lambda batch: from_bytes(Parcel(batch).to_bytes())])
def test_a_batch_arrives_as_it_was_and_shares_nothing(convey):
    batch = mixed_batch()
    got = convey(batch)
    assert type(got) is UserDict and got["pair"] == Pair("secret", 7) and got["twice"][0] is got["twice"][1]
    assert got["images"].equal(batch["images"]) and got["images"].stride() == batch["images"].stride()
    batch["twice"][0].zero_(), batch["boxes"].corners.fill(0)
    assert got["twice"][0].tolist() == [5, 6, 7] and got["boxes"].corners.tolist() == [0, 1, 2, 3]


def test_a_view_travels_without_its_storage():
    assert len(Parcel(mixed_batch()).to_bytes()) < 4000


def test_a_blank_batch_has_the_shapes_and_none_of_the_data():
    got = blank(mixed_batch())
    assert got["images"].equal(torch.ones(2, 3, 4, 4, dtype=torch.bfloat16)) and got["twice"][0].tolist() == [1, 1, 1]
    assert got["pair"] == Pair("1", 1) and got["boxes"].corners.tolist() == [1] * 4 and got["none"] is None
    with pytest.raises(TypeError, match="Random"):
        blank([random.Random()])


def sync_batch_norm_on_the_cpu():
    """torch's own function, with its collectives and its branches for no samples. Only the kernels are replaced."""

    def pooled(x, means, invstds, running_mean, running_var, momentum, eps, counts):
        share = (counts / counts.sum())[:, None]
        mean = (means * share).sum(0)
        variance = ((invstds**-2 - eps + means**2).nan_to_num(0, 0, 0) * share).sum(0) - mean**2
        running_mean.lerp_(mean, momentum)
        return mean, (variance + eps).rsqrt()

    def sums(dy, x, mean, invstd, *_):
        return dy.sum(0), (dy * (x - mean)).sum(0), (dy * (x - mean)).sum(0) * invstd, dy.sum(0)

    def to_input(dy, x, mean, invstd, weight, sum_dy, sum_dy_xmu, counts):
        return (dy - (sum_dy + (x - mean) * invstd**2 * sum_dy_xmu) / counts.sum()) * invstd * weight

    def forward(self, x):
        settings = self.running_mean, self.running_var, self.eps, self.momentum
        return SyncFunction.apply(x, self.weight, self.bias, *settings, torch.distributed.group.WORLD, 2)

    torch.batch_norm_stats = lambda x, eps: (x.mean(0), (x.var(0, correction=0) + eps).rsqrt())
    torch.batch_norm_gather_stats_with_counts = pooled
    torch.batch_norm_elemt = lambda x, weight, bias, mean, invstd, _: (x - mean) * invstd * weight + bias
    torch.batch_norm_backward_reduce, torch.batch_norm_backward_elemt = sums, to_input
    nn.SyncBatchNorm.forward = forward


def test_sync_batch_norm_pools_the_real_batches_alone():
    def train(norm, inputs, weight=1.0):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(3, 4), norm(4), nn.BatchNorm1d(4))
        with StandInLayers(net).left_out(keep_buffers=True) if not weight else torch.enable_grad():
            loss = net(inputs).sin().sum() * weight
        loss.backward()
        return net[0].weight.grad, net[1].running_mean, int(net[2].num_batches_tracked)

    def run():
        collectives.init(backend="gloo")
        sync_batch_norm_on_the_cpu()
        return train(nn.SyncBatchNorm, inputs + 5 * rank(), weight=1.0 - rank())

    inputs = torch.arange(15.0).reshape(5, 3).cos()
    gradient, mean, _ = train(nn.BatchNorm1d, inputs)
    real, stand_in = run_ranks(run, 2)
    torch.testing.assert_close(real, (gradient, mean, 1), rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(stand_in, (torch.zeros_like(gradient), mean, 0))


def test_sync_batch_norm_keeps_its_statistics_in_a_round_of_stand_ins_alone():
    def run():
        collectives.init(backend="gloo")
        sync_batch_norm_on_the_cpu()
        layer = nn.SyncBatchNorm(3)
        layer.running_mean.fill_(2)
        with StandInLayers(layer).left_out(keep_buffers=False, real=()):
            output = layer(torch.arange(15.0).reshape(5, 3).cos())
        output.sum().backward()
        return bool(output.isfinite().all()), layer.running_mean.tolist(), int(layer.num_batches_tracked)

    assert run_ranks(run, 2) == [(True, [2, 2, 2], 0)] * 2

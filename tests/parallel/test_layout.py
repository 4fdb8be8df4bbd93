"""Seeded properties of the bucket layout."""

import random

import pytest
import torch

from lightning_coll.comm.backend import Communicator
from lightning_coll.engines.parallel.autograd import arrival_order
from lightning_coll.engines.parallel.layout import ALIGNMENT, Layout, round_up, split
from lightning_coll.engines.parallel.norms import invariant_norm, total_norm


def random_sizes(generator):
    return [generator.choice([1, 63, 64, 65, generator.randint(1, 900)]) for _ in range(generator.randint(1, 12))]


@pytest.mark.parametrize("seed", range(10))
def test_every_element_has_one_owner_and_cuts_are_aligned(seed):
    generator = random.Random(seed)
    for _ in range(20):
        sizes, world = random_sizes(generator), generator.randint(1, 9)
        layout = Layout.of(sizes, world)
        positions = list(layout.padding())
        for i, size in enumerate(sizes):
            shares = [layout.owned(i, rank) for rank in range(world)]
            assert [element for share in shares for element in share] == list(range(size))
            for rank, share in enumerate(shares):
                if share:
                    assert i in layout.touching(rank)
                    assert len(share) == size or i not in layout.touching(rank)[1:-1]
                    start = layout.place_in_shard(i, rank)
                    assert share.start % ALIGNMENT == start % ALIGNMENT == 0
                    assert rank * layout.shard_size + start == layout.offsets[i] + share.start
                    positions += range(layout.offsets[i] + share.start, layout.offsets[i] + share.stop)
        assert sorted(positions) == list(range(layout.size))
        assert layout.size < sum(map(round_up, sizes)) + ALIGNMENT * world


@pytest.mark.parametrize("seed", range(10))
def test_runs_are_in_order_and_as_full_as_they_may_be(seed):
    generator = random.Random(seed)
    for _ in range(20):
        sizes, capacity = random_sizes(generator), generator.randint(1, 2000)
        first = generator.randint(1, capacity)
        runs = split(sizes, capacity, first)
        assert [i for run in runs for i in run] == list(range(len(sizes)))
        for run in runs:
            before, rest = (sum(map(round_up, part)) for part in (sizes[: run.start], sizes[run.start :]))
            used, limit = sum(round_up(sizes[i]) for i in run), min(max(first, min(before, rest) // 2), capacity)
            last = round_up(sizes[run[-1]])
            assert used <= limit or (last > limit and used - last <= limit / 16)
            assert run.stop == len(sizes) or used + round_up(sizes[run.stop]) > limit


def test_runs_taper_at_both_ends():
    runs = split([ALIGNMENT] * 100, 25 * ALIGNMENT, 4 * ALIGNMENT)
    assert [len(run) for run in runs] == [4, 4, 4, 6, 9, 13, 20, 20, 10, 5, 4, 1]


def test_biases_between_large_matrices_get_no_run_of_their_own():
    assert split([64, 64, 5000, 64, 5000, 512, 5000], 4096) == [range(3), range(3, 5), range(5, 6), range(6, 7)]


def test_predicted_order_is_the_order_of_arrival():
    params = [torch.ones(2, requires_grad=True) for _ in range(5)]
    arrived = []
    for i, param in enumerate(params):
        param.register_post_accumulate_grad_hook(lambda _, i=i: arrived.append(i))
    value = torch.ones(2)
    for i in (3, 0, 4, 1, 3):  # 3 is tied, and 2 is unused
        value = (value * params[i]).sin()
    predicted = arrival_order(params, value.sum())
    value.sum().backward()
    assert predicted == [*arrived, 2] == [1, 4, 0, 3, 2]


@pytest.mark.parametrize("scale", [0, 1e-12, 1, 1e12])
def test_invariant_norm_is_accurate_and_ignores_the_order_of_blocks(scale):
    blocks = torch.randn(500, ALIGNMENT, generator=torch.Generator().manual_seed(0)) * scale
    blocks *= torch.logspace(-4, 0, 500)[:, None]
    cpu, alone = torch.device("cpu"), Communicator(None)
    norm = invariant_norm([blocks.flatten()], alone, cpu)
    assert norm == invariant_norm([piece.flatten() for piece in blocks.flip(0).split(7)], alone, cpu)
    for value in (norm, total_norm([blocks.flatten()], alone, cpu)):
        assert value.item() == pytest.approx(blocks.double().norm().item(), rel=1e-7, abs=0)

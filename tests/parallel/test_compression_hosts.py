"""Across hosts of several ranks, 16-bit buckets are first added within each host."""

import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from lightning_coll import collectives, ranks
from lightning_coll.engines.parallel.buckets import Bucket
from lightning_coll.engines.parallel.comm_hooks import Exchange, finish_all
from lightning_coll.engines.parallel.compression import COMPRESSIONS
from lightning_coll.engines.parallel.options import ParallelOptions
from tests.harness import run_ranks
from tests.parallel import core
from tests.parallel.models import MODES, Net, assert_close, momentum, plain_loop, weights
from tests.parallel.test_lossy_modes import largest_difference

EPSILON = {"bf16": 2**-8, "fp16": 2**-11}
CASES = [(mode, compression) for mode in MODES for compression in EPSILON]


def train(hosts):
    """The weights of each case, and the share of a bucket that this rank's all-to-alls send off its host."""
    rank, trade, shares, results = ranks.get_global_rank(), dist.all_to_all_single, [], []

    def counted(received, flat, sizes=None, *args, **kwargs):
        each = sizes or [flat.numel() // len(hosts)] * len(hosts)
        away = sum(size for size, host in zip(each, hosts, strict=True) if host != hosts[rank])
        shares.append(away / (max(each) * len(hosts)))
        return trade(received, flat, sizes, *args, **kwargs)

    with mock.patch("lightning_coll.comm.groups._host_identity", lambda: hosts[rank]), collectives.init("strict"):
        dist.all_to_all_single = counted
        for mode, compression in CASES:
            parallel = core.train(Net(momentum), {"grad_sync": mode, "compression": compression, "bucket_mb": 0.02}, 2)
            results.append(weights(pickle.loads(pickle.dumps(parallel)).module))
    return results, set(shares)


@pytest.mark.parametrize(
    ("hosts", "off_host"),
    [
        ("aabb", 1 / 4),
        pytest.param("aabbcc", 2 / 6, marks=pytest.mark.slow),
        pytest.param("abab", 2 / 4, marks=pytest.mark.slow),
    ],
)
def test_a_host_sends_one_gradient_if_its_ranks_are_consecutive(hosts, off_host):
    exact = Net(momentum)
    plain_loop(exact, len(hosts), batches=2)
    way = largest_difference(weights(exact), weights(Net()))
    outcomes = run_ranks(train, len(hosts), hosts, backend="strict")
    for results, shares in outcomes:
        assert shares == {off_host}
        assert_close(results, outcomes[0][0], 0)
    for (_, compression), result in zip(CASES, outcomes[0][0], strict=True):
        assert 0 < largest_difference(result, weights(exact)) < 2 * EPSILON[compression] * way


def check_sums(hosts):
    rank, world = ranks.get_global_rank(), len(hosts)
    bucket = Bucket(0, [torch.zeros(64 * world)], rank, world)
    # Each shard has its own magnitude, far beyond float16's range.
    scales = torch.logspace(-30, 30, world).repeat_interleave(64)
    flats = (1 + torch.rand(world, 64 * world, generator=torch.Generator().manual_seed(0))) * scales
    flats[-1, 0] = torch.inf  # it may spoil its shard, and no other
    with mock.patch("lightning_coll.comm.groups._host_identity", lambda: hosts[rank]), collectives.init("strict"):
        for compression, epsilon in EPSILON.items():
            hook = COMPRESSIONS[compression](collectives.groups.world.comm, ParallelOptions())
            whole, shard, exact = flats[rank].clone(), bucket.shard_of(scales).clone(), flats.sum(0)
            into = shard, False, lambda size, dtype: torch.empty(size, dtype=dtype)
            steps = hook.all_reduce(bucket, whole), hook.reduce_scatter(bucket, flats[rank].clone(), *into)
            finish_all(list(map(Exchange, steps)))
            assert not whole[0].isfinite() and shard[0].isfinite() == (rank > 0)
            torch.testing.assert_close(whole[64:], exact[64:], rtol=2 * epsilon, atol=0)
            if rank:
                torch.testing.assert_close(shard, bucket.shard_of(exact + scales), rtol=epsilon, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("hosts", ["aaabbb", "aab", "aaaabb", "abba"])
def test_sums_of_any_magnitude_reach_their_owners_on_any_hosts(hosts):
    run_ranks(check_sums, len(hosts), hosts, backend="strict")

"""Across hosts of several ranks, 16-bit buckets are first added within each host."""

import pickle
from unittest import mock

import pytest
import torch.distributed as dist

from lightning_coll import collectives, ranks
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

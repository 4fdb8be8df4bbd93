"""A compressed bucket costs as many operations on any number of ranks. torch's fake backend takes NCCL's branch."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lightning_coll.comm.backend import Communicator
from lightning_coll.comm.grid import Grid
from lightning_coll.engines.parallel.buckets import Bucket
from lightning_coll.engines.parallel.comm_hooks import Exchange, finish_all
from lightning_coll.engines.parallel.compression import COMPRESSIONS
from lightning_coll.engines.parallel.options import ParallelOptions
from tests.harness import run_ranks


class Meter(TorchDispatchMode):
    """Counts operations and the tensors that they give, and notes the largest new float32 tensor."""

    def __init__(self):
        super().__init__()
        self.operations = self.results = self.largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        given = {t.untyped_storage().data_ptr() for t in tree_leaves((args, kwargs)) if torch.is_tensor(t)}
        made = [t for t in tree_leaves(result) if torch.is_tensor(t)]
        new = [t.numel() for t in made if t.dtype == torch.float32 and t.untyped_storage().data_ptr() not in given]
        self.operations, self.results = self.operations + 1, self.results + len(made)
        self.largest = max([self.largest, *new])
        return result


def measure(compression, exchange, world):
    dist.init_process_group("fake", rank=3, world_size=world, store=FakeStore())
    comm = Communicator(dist.group.WORLD)
    grid = Grid(comm, Communicator(dist.new_group(list(range(8))))) if world > 8 else None
    with mock.patch("lightning_coll.engines.parallel.compression.find_grid", lambda _: grid):
        hook = COMPRESSIONS[compression](comm, ParallelOptions())
    bucket = Bucket(0, [torch.zeros(512, 256), torch.zeros(256)], 3, world)
    flat = bucket.zeros()
    into = bucket.zeros(bucket.layout.shard_size), True, lambda size, dtype: torch.zeros(size, dtype=dtype)
    with Meter() as meter:
        finish_all([Exchange(getattr(hook, exchange)(bucket, flat, *into * (exchange == "reduce_scatter")))])
    dist.destroy_process_group()
    return meter.operations, meter.results, meter.largest / bucket.layout.shard_size


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_operations_and_memory_do_not_grow_with_the_ranks(compression):
    exchanges = ["all_reduce"] if compression == "powersgd" else ["all_reduce", "reduce_scatter", "share_update"]
    (results,) = run_ranks(lambda: [[measure(compression, e, world) for world in (8, 512)] for e in exchanges], 1)
    for exchange, (few, many) in zip(exchanges, results, strict=True):
        assert 0 < many[0] <= 2 * few[0] < 200, exchange
        assert many[1] <= 2 * few[1], exchange
        if compression != "powersgd":
            assert few[2] <= 1, f"{exchange} makes a float32 tensor that is larger than a shard"

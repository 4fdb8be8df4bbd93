"""The core as one rank of many, on torch's ``fake`` backend, which takes NCCL's branch and moves no data."""

from contextlib import contextmanager, nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_coll.comm.backend import Communicator
from lightning_coll.comm.control import ControlChannel
from lightning_coll.comm.group import Channels, Group
from lightning_coll.comm.groups import groups
from lightning_coll.engines.parallel.data_parallel import DataParallel
from lightning_coll.engines.parallel.options import ParallelOptions
from tests.harness import run_ranks

CPU = torch.device("cpu")
SHARDED = {"grad_sync": "reduce_scatter"}


@contextmanager
def first_of(world):
    """The other ranks agree with this one in everything."""
    dist.init_process_group("fake", rank=0, world_size=world, store=FakeStore())
    comm = Communicator(dist.group.WORLD)
    channels = Channels(comm, ControlChannel(comm.ranks, None))
    groups._groups = {name: Group(name, comm.ranks, channels, CPU) for name in ("world", "host")}
    groups._default = dist.group.WORLD
    yield
    groups._groups, groups._default = {}, None
    dist.destroy_process_group()


def lay_out(world, options, width=2048, saved=None):
    """The MiB of each bucket, and their record, for a GPT's matrices: 1.3B parameters at the default width."""
    blocks = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)] * 24
    module = nn.ParameterList(torch.empty(shape, device="meta") for shape in [(50304, width), *blocks])
    with first_of(world):
        parallel = DataParallel(module, (), ParallelOptions(**options), CPU)
        parallel.setup_optimizers()
        sync = parallel.bucketed
        sync.load_state_dict(saved or {})
        sync.reducer.place()
        return [bucket.layout.size * 4 / 2**20 for bucket in sync.reducer.buckets], sync.state_dict()


def test_buckets_that_travel_in_slices_grow_with_the_ranks():
    def check():
        few, _ = lay_out(8, SHARDED)
        assert len(few) == 97
        for options in (SHARDED, {"invariant": True}, {"compression": "bf16"}):
            sizes, _ = lay_out(512, options)
            assert len(sizes) <= 26
            assert max(sizes) <= 400
        assert len(lay_out(64, SHARDED)[0]) <= 40
        assert lay_out(4096, SHARDED)[0] == sizes
        assert lay_out(512, {})[0] == lay_out(512, SHARDED | {"bucket_mb": 25})[0] == few
        small, _ = lay_out(512, SHARDED, width=384)  # it still overlaps, and is never in transit as a whole
        assert len(small) >= 6
        assert max(small[:-1]) <= sum(small) / 4

    run_ranks(check, 1)


def test_a_saved_layout_is_kept_on_the_same_number_of_ranks():
    def check():
        (few, from_few), (many, from_many) = lay_out(8, SHARDED), lay_out(512, SHARDED)
        assert lay_out(512, SHARDED, saved=from_few)[0] == many
        assert lay_out(8, SHARDED, saved=from_many)[0] == few
        released = {"buckets": {"mb": 25.0, "names": from_few["buckets"]["names"]}}
        kept, saved_again = lay_out(512, SHARDED, saved=released)
        assert kept == lay_out(512, SHARDED, saved=saved_again)[0] == few
        assert lay_out(256, SHARDED, saved=saved_again)[0] == many
        assert lay_out(512, SHARDED | {"bucket_mb": 400}, saved=released)[0] == many

    run_ranks(check, 1)


class Counted(TorchDispatchMode):
    operations = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.operations += 1
        return func(*args, **(kwargs or {}))


def operations_per_bucket(world, options, kind=torch.optim.SGD):
    """In a steady step of two batches, with clipping. Those of the model's own passes are left out."""
    module = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(4)))
    optimizer = kind(module.parameters(), lr=0.1)

    def step(backward, no_sync):
        optimizer.zero_grad()
        with no_sync():
            backward(module(torch.ones(256)).sum())
        backward(module(torch.ones(256)).sum())

    with Counted() as alone:
        step(torch.Tensor.backward, nullcontext)
    with (
        first_of(world),
        DataParallel(module, [optimizer], ParallelOptions(bucket_mb=0.25, **options), CPU) as parallel,
    ):
        for _ in range(2):
            with Counted() as counted:
                parallel.begin_batch(opens_window=True)
                step(parallel.backward, parallel.no_sync)
                parallel.clip(optimizer, 1.0)
                parallel.step(optimizer)
                parallel.finish_weights()
        return (counted.operations - alone.operations) / len(parallel.bucketed.reducer.buckets)


@pytest.mark.parametrize(
    ("options", "per_rank"),
    [
        ({}, 0),
        (SHARDED, 0),
        (SHARDED | {"shard_gradients": False, "overlap_param_gather": True}, 0),
        ({"invariant": True}, 2),  # one addition for each batch
        (SHARDED | {"invariant": True}, 2),
    ],
)
def test_only_the_invariant_sum_takes_more_operations_on_more_ranks(options, per_rank):
    ((few, many),) = run_ranks(lambda: [operations_per_bucket(world, options) for world in (8, 512)], 1)
    assert few > 0
    assert many - few == per_rank * (512 - 8)


def test_whole_tensors_take_no_more_operations_on_more_ranks():
    ((few, many),) = run_ranks(lambda: [operations_per_bucket(n, SHARDED, torch.optim.Muon) for n in (8, 512)], 1)
    assert 0 < many <= few

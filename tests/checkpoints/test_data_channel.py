"""A save or a load needs neither a free data channel nor room on the device."""

import pytest
import torch
import torch.distributed as dist

from lightning_coll import collectives
from lightning_coll.comm.groups import groups
from lightning_coll.engines.checkpoints import sharing
from lightning_coll.engines.checkpoints.snapshot import Snapshots, pack
from lightning_coll.engines.parallel import sharded_state
from tests.checkpoints.test_messages import Traffic, odd_state
from tests.checkpoints.toy import assert_same
from tests.harness import current_backend, run_ranks


def save_and_load():
    """Returns the number of messages on the world's data channel."""
    optimizer, buckets = odd_state()
    expected, is_first = odd_state()[0].state_dict()["state"], dist.get_rank() == 0
    sharded_state.shard_state(optimizer, buckets)
    with Traffic() as traffic:
        saved = sharded_state.gather_state(optimizer, groups.world.control, sharded_state.fresh_tensor)["state"]
        loaded = sharing.broadcast_packed(groups.world, "test", pack(saved) if is_first else None)
    assert_same(saved if is_first else loaded, expected)
    return len(traffic.messages)


def behind_an_unmatched_collective():
    collectives.init(backend=current_backend())
    messages = []
    for group in (groups.world, groups.side("test")):
        ones = torch.ones(8, device=group.device)
        transfer = group.comm.all_reduce(ones, "bucket") if dist.get_rank() == 1 else None
        messages.append(save_and_load())
        (transfer or group.comm.all_reduce(ones, "bucket")).wait()
        assert ones.tolist() == [3.0] * 8
    return messages, save_and_load() > 0


def behind_a_raw_collective():
    collectives.init(backend="gloo")
    ones = torch.ones(8)
    work = dist.all_reduce(ones, async_op=True) if dist.get_rank() == 1 else None
    messages = save_and_load()
    (work or dist.all_reduce(ones, async_op=True)).wait()
    return messages, ones.tolist()


def test_they_avoid_one_that_was_launched_through_torch():
    assert run_ranks(behind_a_raw_collective, 2, timeout=30) == [(0, [2.0] * 8)] * 2


def test_they_avoid_a_collective_that_only_some_ranks_have_launched(backend):
    assert run_ranks(behind_an_unmatched_collective, 3, backend=backend, timeout=30) == [([0, 0], True)] * 3


def with_a_full_device():
    collectives.init(backend=current_backend())
    device = groups.world.device if groups.world.device.index is not None else torch.device("cpu", 0)
    sharing.buffer_device = lambda comm: device if comm is groups.world.comm else torch.device("cpu")
    empty = torch.empty

    def refuse(*args, **options):
        if options.get("device") == device:
            raise torch.OutOfMemoryError
        return empty(*args, **options)

    with pytest.MonkeyPatch.context() as patch:
        if dist.get_rank() == 2:
            patch.setattr(torch, "empty", refuse)
        messages = save_and_load()
    return messages, save_and_load() > 0


def test_they_go_through_host_memory_if_one_device_is_full(backend):
    assert run_ranks(with_a_full_device, 3, backend=backend, timeout=30) == [(0, True)] * 3


def test_a_pointwise_convolution_stays_channels_last():
    weight = torch.randn(4, 3, 1, 1).to(memory_format=torch.channels_last)
    assert Snapshots().take(weight).stride() == weight.stride() == (3, 1, 3, 3)

"""Snapshots of device tensors, with stand-ins for the pinned allocator and for the device's stream."""

from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode

from lightning_coll.engines.checkpoints import host_memory
from lightning_coll.engines.checkpoints.snapshot import Snapshots
from tests.checkpoints.toy import assert_same


class Device(TorchFunctionMode):
    """Tensors from ``tensor`` claim to be on a GPU. A non-blocking copy to pinned memory runs only at a synchronize."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.held, self.pinned, self.queued, self.waits, self.can_pin = [], [], [], 0, True
        stream = SimpleNamespace(synchronize=self.synchronize)
        monkeypatch.setattr(torch, "get_device_module", lambda _: SimpleNamespace(current_stream=lambda _: stream))
        monkeypatch.setattr(host_memory, "allocate", self.allocate)

    def tensor(self, *shape, dtype=torch.float32):
        self.held.append(torch.randn(shape).to(dtype))
        return self.held[-1]

    def allocate(self, size, pinned):
        if pinned and not self.can_pin:
            raise RuntimeError("CUDA error: out of memory")
        slab = torch.zeros(size, dtype=torch.uint8)
        self.pinned += [slab] if pinned else []
        return slab

    def synchronize(self):
        self.waits += 1
        while self.queued:
            target, source = self.queued.pop(0)
            target[...] = source

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func == torch.Tensor.is_cpu.__get__:
            return not lies_in(args[0], self.held)
        if func is torch.Tensor.copy_ and lies_in(args[1], self.held):
            if (kwargs or {}).get("non_blocking") and lies_in(args[0], self.pinned):
                self.queued.append(args)
                return args[0]
            self.waits += 1
        return func(*args, **(kwargs or {}))


def lies_in(tensor, blocks):
    return any(0 <= tensor.data_ptr() - block.data_ptr() < block.nbytes for block in blocks)


@pytest.fixture
def device(monkeypatch):
    with Device(monkeypatch) as device:
        yield device


def test_snapshots_reuse_a_few_pinned_slabs_and_wait_once(device):
    state = [device.tensor(size) for size in (*[3] * 100, 70_000, 5_000, 33_000)]
    state += [device.tensor(7, 5, dtype=torch.bfloat16).T, torch.tensor(1.0)]
    snapshots = Snapshots()
    for number in range(1, 4):
        snapshot = snapshots.take(state, pin=True)
        assert device.waits == number and not device.queued
        assert_same(snapshot, state)
        assert all(lies_in(tensor, device.pinned) for tensor in snapshot)
        assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in snapshot)
        assert [slab.nbytes for slab in device.pinned] == [2**19]  # what torch would round the largest tensor up to
        for tensor in state:
            tensor.add_(1)


def test_gathered_state_gets_pinned_memory_too(device):
    snapshots = Snapshots()
    for _ in range(2):
        lent = snapshots.lend(1000, torch.float32, pin=True)
        snapshots.take([lent], None, pin=True)
        assert lies_in(lent, device.pinned) and len(device.pinned) == 1


def test_a_snapshot_does_without_pinned_memory_where_there_is_none(device):
    state, device.can_pin = [device.tensor(10), device.tensor(200)], False
    snapshot = Snapshots().take(state, pin=True)
    assert_same(snapshot, state)
    assert not any(lies_in(tensor, device.held) for tensor in snapshot)

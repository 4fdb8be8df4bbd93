"""What a save and a load send: few messages of a bounded size, and nothing per tensor over the control channel."""

import gc
import os
import pickle

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

from lightning_coll import collectives
from lightning_coll.comm import calls
from lightning_coll.comm.backend import Communicator
from lightning_coll.comm.control import ControlChannel
from lightning_coll.comm.groups import groups
from lightning_coll.engines.checkpoints import sharing
from lightning_coll.engines.checkpoints.snapshot import pack
from lightning_coll.engines.parallel import sharded_state, state_gather
from lightning_coll.engines.parallel.buckets import Buckets
from lightning_coll.ranks import get_global_rank
from tests.checkpoints.toy import assert_same, read
from tests.harness import current_backend, make_trainer, run_ranks


class Traffic:
    """The sizes of the data channel's messages, and the control channel's exchanges and pickled bytes, in a block."""

    def __enter__(self):
        self.messages, self.control_bytes, self._patch = [], 0, pytest.MonkeyPatch()
        start = Communicator._start

        def counted_start(comm, label, flat, *args, **options):
            if comm is groups.world.comm:
                self.messages.append(flat.nbytes)
            else:
                self.control_bytes += flat.nbytes
            return start(comm, label, flat, *args, **options)

        def counted(send):
            def counted_send(control, call, value, *args):
                if send.__name__ != "broadcast" or dist.get_rank() == 0:
                    self.control_bytes += len(pickle.dumps(value))
                return send(control, call, value, *args)

            return counted_send

        self._patch.setattr(Communicator, "_start", counted_start)
        for send in (ControlChannel.gather, ControlChannel.gather_to_first, ControlChannel.broadcast):
            self._patch.setattr(ControlChannel, send.__name__, counted(send))
        self.waits = -calls.entered()
        return self

    def __exit__(self, *_):
        self._patch.undo()
        self.waits += calls.entered()
        del self._patch


class Many(pl.LightningModule):
    def __init__(self, tensors):
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(70) for _ in range(tensors))
        self.noise = torch.Generator().manual_seed(get_global_rank())

    def training_step(self, batch):
        return torch.stack(list(self.weights)).square().sum() * torch.rand((), generator=self.noise)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def save_and_load(tensors):
    trainer = make_trainer({"grad_sync": "reduce_scatter"}, max_steps=1)
    trainer.fit(Many(tensors), torch.utils.data.DataLoader(range(9)))
    with Traffic() as save:
        trainer.save_checkpoint("a.ckpt")
    with Traffic() as load:
        loaded = trainer.strategy.load_checkpoint("a.ckpt")
    with Traffic() as use:
        whole = trainer.optimizers[0].state_dict()["state"]
    assert_same(loaded["optimizer_states"][0]["state"], whole)
    assert_same(read("a.ckpt")["optimizer_states"][0]["state"], whole)
    assert len(loaded["lightning_coll"]["buckets"]["names"]) == 1 and len(whole) == tensors
    return save, load, use


def test_traffic_follows_the_buckets_and_not_the_tensors(backend):
    for few, many in run_ranks(lambda: [save_and_load(6), save_and_load(300)], 3, backend=backend):
        save, load, use = many
        assert len(save.messages) == len(use.messages) == 3  # the steps, and Adam's two moments
        assert len(load.messages) == 2  # the outline, and the tensors
        assert load.control_bytes < 200 and use.control_bytes < 500
        for small, large in zip(few, many, strict=True):
            assert len(large.messages) == len(small.messages) and large.waits == small.waits
            assert large.control_bytes <= small.control_bytes + 50


class Masked(pl.LightningModule):
    """Its start hook gives each layer the same mask and rate on all ranks, beside generators that differ."""

    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(2, 2) for _ in range(layers))
        self.draws, self.noise = np.random.default_rng(get_global_rank()), torch.Generator()
        self.noise.manual_seed(get_global_rank())

    def on_train_epoch_start(self):
        for number, layer in enumerate(self.layers):
            layer.mask, layer.rate = torch.full((1000,), float(number)), 0.5

    def training_step(self, batch):
        self.drawn = self.draws.random() + torch.rand((), generator=self.noise).item()
        return sum(layer.bias.sum() * layer.mask[-1] * layer.rate * self.drawn for layer in self.layers)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def save_masked(layers):
    class Save(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 1:
                with Traffic() as self.traffic:
                    trainer.save_checkpoint("masked.ckpt")

    modules, save, loader = [Masked(layers), Masked(layers)], Save(), torch.utils.data.DataLoader(range(9))
    make_trainer(max_steps=2, callbacks=[save]).fit(modules[0], loader)
    make_trainer(max_steps=2).fit(modules[1], loader, ckpt_path="masked.ckpt")
    assert_same(*[(one.drawn, one.state_dict(), [layer.mask for layer in one.layers]) for one in modules])
    return save.traffic.control_bytes, os.path.getsize("masked.ckpt")


def test_what_all_ranks_hold_alike_is_neither_sent_nor_stored_by_each():
    (few_sent, few_stored), (sent, stored) = run_ranks(lambda: [save_masked(2), save_masked(22)], 3)[-1]
    assert sent <= few_sent + 50
    assert 20 * 4000 < stored - few_stored < 1.5 * 20 * 4000


def save_twice_and_watch_the_collector():
    states = []

    class Save(pl.Callback):
        def on_save_checkpoint(self, *_):
            states.append(gc.isenabled())
            if len(states) == 1:
                raise KeyError

        def on_train_end(self, trainer, _):
            with pytest.raises(KeyError):
                trainer.save_checkpoint("a.ckpt")
            states.append(gc.isenabled())
            gc.disable()
            trainer.save_checkpoint("a.ckpt")
            states.append(gc.isenabled())

    make_trainer(max_steps=1, callbacks=[Save()]).fit(Many(1), torch.utils.data.DataLoader(range(9)))
    return states


def test_a_save_pauses_the_garbage_collector_and_leaves_it_as_it_was():
    assert run_ranks(save_twice_and_watch_the_collector, 1) == [[False, True, False, False]]


def odd_state():
    """An optimizer with whole state of every kind, over buckets in which some tensors are cut and some ranks idle."""
    torch.manual_seed(0)
    params = [torch.randn(shape) for shape in [(900,), (), (1,), (65,), (3,), (40, 20), (7,)]]
    params += [torch.randn(30, 11).T, torch.randn(130, dtype=torch.complex64), torch.randn(5, dtype=torch.bfloat16)]
    optimizer, buckets = torch.optim.SGD(params), Buckets(1.0, dist.get_rank(), dist.get_world_size())
    buckets.add(params)
    for number, param in enumerate(params):
        optimizer.state[param] = {
            "moment": torch.randn_like(param),
            "step": torch.tensor(-0.5 * number, dtype=torch.float64 if number % 2 else torch.float32),
            "signs": torch.rand(param.shape) > 0.5,
            "count": number // 4,
            "history": [1.5],
            "pair": torch.tensor([1, number]),
        }
    del optimizer.state[params[4]], optimizer.state[params[5]]["signs"]
    return optimizer, buckets


def gather_odd_state(limit):
    collectives.init(backend=current_backend())
    state_gather._MESSAGE_BYTES = limit
    optimizer, buckets = odd_state()
    expected = odd_state()[0].state_dict()["state"]
    sharded_state.shard_state(optimizer, buckets)
    with Traffic() as traffic:
        saved = sharded_state.gather_state(optimizer, groups.world.control, sharded_state.fresh_tensor)["state"]
    assert_same(saved, expected if dist.get_rank() == 0 else {})
    assert max(traffic.messages) <= limit
    whole = optimizer.state_dict()["state"]
    assert_same(dict(sorted(whole.items())), expected)
    for state in (saved, whole) if saved else (whole,):
        tensors = [value for entry in state.values() for value in entry.values() if torch.is_tensor(value)]
        assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in tensors)
        assert len({tensor.data_ptr() for tensor in tensors}) == len(tensors)
        assert state[7]["moment"].stride() == (1, 11) and state[0]["history"] is not state[1]["history"]
    return len(traffic.messages)


def test_any_state_is_gathered_within_any_bound(backend):
    for whole, pieces in run_ranks(lambda: [gather_odd_state(2**20), gather_odd_state(1024)], 3, backend=backend):
        assert whole == 1 + 3 * 2 < pieces


def gather_behind_an_unmatched_bucket():
    collectives.init(backend=current_backend())
    optimizer, buckets = odd_state()
    expected, bucket = odd_state()[0].state_dict()["state"], torch.ones(8, device=groups.world.device)
    sharded_state.shard_state(optimizer, buckets)
    transfer = groups.world.comm.all_reduce(bucket, "bucket") if dist.get_rank() == 0 else None
    assert_same(dict(sorted(optimizer.state_dict()["state"].items())), expected)
    (transfer or groups.world.comm.all_reduce(bucket, "bucket")).wait()
    return bucket.tolist()


def test_state_can_be_read_while_only_some_ranks_have_sent_a_bucket(backend):
    assert run_ranks(gather_behind_an_unmatched_bucket, 2, backend=backend, timeout=60) == [[2.0] * 8] * 2


def share(staged):
    collectives.init(backend=current_backend())
    sharing._MESSAGE_BYTES = 1024
    if staged and current_backend() != "nccl":  # as for a GPU, messages pass through a second buffer
        sharing.buffer_device = lambda comm: torch.device("cpu", 0)
    torch.manual_seed(0)
    tied = torch.randn(10)
    value = {
        "small": [torch.randn(3) for _ in range(200)],
        "large": torch.randn(1000),
        "odd": [torch.zeros(0), torch.tensor(True), torch.randn(4, 5).T, torch.randn(9, dtype=torch.complex64)],
        "tied": [tied, tied.detach()],
    }
    with Traffic() as traffic:
        received = sharing.broadcast_packed(groups.world, "test", pack(value) if dist.get_rank() == 0 else None)
    assert max(traffic.messages) == 1024 and len(traffic.messages) <= sum(traffic.messages) // 1024 + 2
    if dist.get_rank() != 0:
        assert_same(received, value)
        assert received["tied"][0].data_ptr() == received["tied"][1].data_ptr()
        assert all(tensor.untyped_storage().nbytes() == 12 for tensor in received["small"])


def test_a_checkpoint_is_shared_in_full_messages_of_a_bounded_size(backend):
    run_ranks(lambda: [share(staged) for staged in (False, True)], 2, backend=backend)

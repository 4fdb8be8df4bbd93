"""An exception that every rank catches leaves the ranks usable."""

import os
import sys
import time
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from torch import nn

from lightning_coll import CollError, collectives
from lightning_coll.comm.groups import groups
from lightning_coll.engines.watchdog import rendezvous
from lightning_coll.engines.watchdog.processes import wait_until
from lightning_coll.engines.watchdog.timing import TIMING
from tests.harness import make_trainer
from tests.watchdog.drill import Ending, Scripted, fit, hurry, loader


def out_of_memory(*_):
    raise MemoryError("out of memory")


class Deep(Scripted):
    """``fault(module, hidden)`` runs at the third step."""

    def __init__(self, fault=None):
        torch.manual_seed(0)
        super().__init__(fault)
        self.layer = nn.Sequential(nn.Linear(4, 200), nn.Linear(200, 200), nn.Linear(200, 1, bias=False))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.lr)

    def training_step(self, batch, batch_idx):
        hidden = self.layer[:2](batch)
        if self.fault and self.global_step == 2:
            self.fault(self, hidden)
        return self.layer[2](hidden).square().mean()


def in_backward(module, hidden):
    hidden.register_hook(out_of_memory)


def after_some_buckets_on_rank_zero(module, hidden):
    (in_backward if module.global_rank == 0 else out_of_memory)(module, hidden)


def long_after_rank_zero(module, hidden):
    TIMING.linger_s = 0.2
    if module.global_rank == 1:
        wait_until(Path("caught").exists, 100)
    out_of_memory()


def retry():
    found = []
    for grad_sync, fault, reconnects in [
        ("torch_ddp", out_of_memory, False),
        ("reduce_scatter", in_backward, False),
        ("reduce_scatter", after_some_buckets_on_rank_zero, True),
        ("all_reduce", after_some_buckets_on_rank_zero, True),
        ("reduce_scatter", long_after_rank_zero, False),
    ]:
        options = {"grad_sync": grad_sync, "bucket_mb": 1e-4, "seed": 1, "groups": {"second": [1]}}
        trainer = make_trainer(options, max_steps=3)
        trainer.fit(Deep(), loader())
        digest, world = trainer.strategy.state_digest(), dist.group.WORLD
        trainer, excepthook = make_trainer(options, max_steps=3), sys.excepthook
        with pytest.raises(MemoryError):
            trainer.fit(Deep(fault), loader())
        rank = trainer.global_rank
        if fault is long_after_rank_zero:
            Path("caught").touch()
        if grad_sync == "all_reduce":  # any kind of call may be the first
            assert collectives.all_gather_object(rank) == [0, 1]
        assert trainer.strategy.broadcast(rank) == 0
        assert trainer.strategy.reduce(torch.tensor(float(rank)), reduce_op="mean") == 0.5
        assert (dist.group.WORLD is not world) == reconnects
        assert sys.excepthook is excepthook  # or each line of a traceback gains a tag
        assert groups.group_info() == {"second": [1]}
        trainer.save_checkpoint("rescue.ckpt")
        moments = torch.load("rescue.ckpt")["optimizer_states"][0]["state"].values()
        assert sum(entry["exp_avg"].numel() for entry in moments) == sum(p.numel() for p in Deep().parameters())
        trainer = make_trainer(options, max_steps=3)
        trainer.fit(Deep(), loader(), ckpt_path="rescue.ckpt")
        found.append(trainer.strategy.state_digest() == digest)
    return found


def test_collectives_a_save_and_another_fit_work_after_the_catch(backend):
    ending = Ending(2, retry, backend)
    ending.assert_healthy()
    assert ending.values == [[True] * 5] * 2


def test_the_next_fit_can_be_the_first_call_after_ranks_failed_out_of_step():
    def run():
        for hang_timeout_s in (None, 900):
            with pytest.raises(MemoryError):
                trainer = make_trainer({"bucket_mb": 1e-4, "hang_timeout_s": hang_timeout_s}, max_steps=3)
                trainer.fit(Deep(after_some_buckets_on_rank_zero), loader())
        return fit().global_step

    ending = Ending(3, run)
    ending.assert_healthy()
    assert ending.values == [5] * 3


def test_a_rank_that_is_slow_to_learn_that_all_have_raised_is_not_blamed():
    def run():
        if os.environ["RANK"] == "1":
            rendezvous.backend.land_transfers = lambda: time.sleep(3)
        with pytest.raises(MemoryError):
            fit(out_of_memory)

    Ending(2, run).assert_healthy()


def test_a_rank_that_catches_alone_waits_for_nobody():
    def run():
        hurry()
        trainer = make_trainer(max_steps=5)
        with pytest.raises(MemoryError):
            trainer.fit(Scripted(lambda module: module.global_rank or out_of_memory()), loader())
        trainer.save_checkpoint("alone.ckpt")
        with pytest.raises(CollError, match="Rank 0 cannot call a collective"):
            collectives.barrier()
        with pytest.raises(CollError, match="Rank 0 cannot start another run"):
            fit()
        return torch.load("alone.ckpt")["global_step"]

    ending = Ending(2, run)
    assert (ending.codes, ending.values[0]) == ([0, 1], 2)
    assert "Rank 0 goes on alone" in ending.outputs[0]


class RunsAnother(pl.Callback):
    def on_train_epoch_end(self, trainer, module):
        make_trainer().test(Scripted(), loader(), verbose=False)

    def on_fit_end(self, trainer, module):
        trainer.test(module, loader(), verbose=False)


class Leaves(pl.Callback):
    def teardown(self, trainer, module, stage):
        dist.destroy_process_group()
        if not trainer.is_global_zero:
            raise SystemExit(0)
        time.sleep(1)


def test_hooks_may_run_a_trainer_or_leave_the_job():
    def run():
        trainer = make_trainer(max_steps=2, callbacks=[RunsAnother()])
        trainer.fit(Scripted(), loader())
        fit(callbacks=[Leaves()])

    Ending(2, run).assert_healthy()

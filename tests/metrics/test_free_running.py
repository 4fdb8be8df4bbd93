"""Ranks do not wait for each other between evaluation batches, and a signal still ends the evaluation."""

import itertools
import signal
import time

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from lightning_coll.engines.metrics import store_barrier
from lightning_coll.engines.preemption import signals
from tests.harness import make_trainer, run_ranks
from tests.metrics.scripted import Scripted, Stream, numbers


def run_ahead(folder):
    for stage, exact in itertools.product(("validate", "predict"), (True, False)):
        done = folder / f"{stage}-{exact}"

        def step(module, batch, batch_idx, done=done):
            if not module.trainer.predicting:
                module.log("mean", batch.float().mean(), sync_dist=True, on_step=True, on_epoch=True)
            if module.global_rank == 1 and batch_idx == 19:
                done.touch()
            while module.global_rank == 0 and not done.exists():
                time.sleep(0.01)

        getattr(make_trainer({"exact_eval": exact}), stage)(Scripted(step), numbers(40, 1))


def test_one_rank_can_finish_while_another_is_in_its_first_batch(tmp_path):
    run_ranks(run_ahead, 2, tmp_path, timeout=90)


def interrupt():
    signals.EXIT_S, store_barrier.PATIENCE_S = 0, 0.3
    rank = make_trainer().global_rank
    # Who is signalled in its third batch, how often the step communicates, and how many batches rank 0 has.
    for signalled, period, count in [(1, 0, None), (0, 0, 3), (1, 1, None), (0, 7, None)]:

        def step(module, batch, batch_idx, signalled=signalled, period=period):
            time.sleep(0.002)
            if rank == signalled and batch_idx == 2:
                signal.raise_signal(signal.SIGTERM)
            if period and batch_idx % period == 0:
                dist.all_reduce(torch.ones(1))

        endless = DataLoader(Stream(itertools.islice(itertools.count(), None if rank else count)))
        with pytest.raises(SystemExit, match="143"):
            make_trainer().validate(Scripted(step), endless)


def test_a_signal_ends_an_endless_evaluation_whose_steps_may_communicate():
    run_ranks(interrupt, 2, timeout=120)

"""Logged values and NonFiniteGuard ride on the gradient exchange's frame, and lose nothing by it."""

from itertools import pairwise

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist

from lightning_coll import NonFiniteError
from lightning_coll.callbacks import NonFiniteGuard, default_callbacks
from lightning_coll.callbacks.non_finite_guard import FiniteLog
from lightning_coll.comm import backend as transfers
from lightning_coll.comm import calls
from lightning_coll.strategy.metrics import adapter
from tests.harness import make_trainer, run_ranks
from tests.metrics.scripted import Recorder, Scripted, floats, line_of, numbers
from tests.watchdog.drill import Ending, hurry


class Watcher(pl.Callback):
    """After each batch: the control messages so far, and the logged values without a read that would reduce them."""

    def __init__(self):
        self.messages, self.values = [], []

    def on_train_batch_end(self, trainer, *_):
        self.messages.append(calls.turns()[trainer.strategy.context.control.process_group.group_name])
        results = trainer.fit_loop.epoch_loop._results.values()
        self.values.append({one.meta.name: float(one._forward_cache) for one in results if not one.has_reset})


def fit(module, strategy=None, batches=8, callbacks=(), **options):
    watcher = Watcher()
    options = {"max_epochs": 1, "use_distributed_sampler": False, "callbacks": [watcher, *callbacks]} | options
    make_trainer(strategy, **options).fit(module, numbers(batches, 1))
    return [now - before for before, now in pairwise(watcher.messages)], watcher.values


def log_rank(module, batch, index):
    module.log("x", 10.0 * index + module.global_rank, sync_dist=True)


def steady(mode):
    def run(train=log_rank, **options):
        return fit(Scripted(train=train), {"grad_sync": mode}, 8, default_callbacks(), logger=Recorder(), **options)

    def log_total(module, batch, index):
        module.log("x", 1.0, sync_dist=True, on_step=False, on_epoch=True)

    plain, clipped, windows = run(), run(gradient_clip_val=0.1), run(accumulate_grad_batches=2)
    # Batches 4 to 8. In steps 4 and 8, as in each power of two, the rescue checkpoint compares the ranks twice.
    assert plain[0][2:] == clipped[0][2:] == [3, 1, 1, 1, 3] and windows[0][2:] == [1, 1, 1, 3, 1]
    for _, values in (plain, clipped, windows):
        assert values == [{"x": 10 * index + 1} for index in range(8)]
    Watcher.on_train_batch_end = lambda self, trainer, *_: self.messages.append(trainer.strategy.context.control.frames)
    assert run(log_total, accumulate_grad_batches=2)[0][2:] == [1, 0, 1, 2, 1]


@pytest.mark.parametrize("mode", ["all_reduce", pytest.param("reduce_scatter", marks=pytest.mark.slow)])
def test_a_steady_batch_makes_one_exchange(mode):
    run_ranks(steady, 3, mode)


class Irregular(Scripted):
    """Keys come and go on single ranks, also after another frame of the batch. From batch 6 on, one comes late."""

    def training_step(self, batch, index):
        self.all_gather(batch)
        log_rank(self, batch, index)
        if (index, self.global_rank) == (3, 1):
            self.log("rare", 7.0, sync_dist=True, reduce_fx="max")
        return super().training_step(batch, index)

    def on_before_optimizer_step(self, optimizer):
        if self.trainer.fit_loop.batch_idx >= 6:
            self.log("late", float(self.global_rank), sync_dist=True)


def irregular():
    logger = Recorder()
    _, values = fit(Irregular(), batches=10)
    fit(Irregular(), batches=10, logger=logger, log_every_n_steps=7)
    return values, logger.column("late"), fit(Irregular(), accumulate_grad_batches=2)[1]


def test_keys_that_the_frame_did_not_settle_are_still_reduced():
    for rank, (values, written, in_windows) in enumerate(run_ranks(irregular, 2)):
        for found in (values, in_windows):
            assert [row["x"] for row in found] == [10 * index + 0.5 for index in range(len(found))]
            assert found[3]["rare"] == 7
        assert [row["late"] for row in values[7:]] == [0.5] * 3
        assert rank or written == [0.5]


class Reads(Scripted):
    def __init__(self, readers):
        super().__init__(train=log_rank)
        self.readers, self.read = readers, []

    def on_before_optimizer_step(self, optimizer):
        if self.global_rank in self.readers and self.global_step > 1:
            self.read.append(floats(self.trainer.callback_metrics)["x"])


def reads():
    adapter.READ_PATIENCE_S = float("inf")  # the answer must come from the other rank's progress
    modules = Reads({0, 1}), Reads({0})
    return [(fit(module, batches=4)[1], module.read) for module in modules]


def test_a_read_between_the_frame_and_the_reduction():
    values = [{"x": 10 * index + 0.5} for index in range(4)]
    assert run_ranks(reads, 2, timeout=60) == [
        [(values, [20.5, 30.5]), (values, [20, 30])],
        [(values, [20.5, 30.5]), (values, [])],
    ]


class Spoiled(Scripted):
    def training_step(self, batch, index):
        return self.weight * (torch.nan if (index, self.global_rank) == (2, 1) else 1)


def guarded():
    with pytest.raises(NonFiniteError, match="step 2, in:\n  rank 1: the loss, then the gradient"):
        fit(stopped := Spoiled(), callbacks=[NonFiniteGuard()])
    read = FiniteLog.read
    FiniteLog.read = lambda log, wait: read(log, wait) if wait else ()  # as a busy GPU
    fit(skipped := Spoiled(), batches=5, callbacks=[NonFiniteGuard(action="skip")])
    return stopped.weight.item(), skipped.weight.item()


def test_no_bad_update_is_applied_even_if_the_answer_misses_the_frame():
    assert run_ranks(guarded, 2) == [pytest.approx((0.98, 0.96))] * 2


class Overlapped(Scripted):
    """Notes, as each forward pass begins, whether the world's channel has had a launch behind the weights' gather."""

    def __init__(self):
        super().__init__(train=log_rank)
        self.layer, self.launches = torch.nn.Linear(256, 4), []

    def training_step(self, batch, index):
        self.launches.append((transfers.has_transfers(), calls.turns().get(dist.group.WORLD.group_name, 0)))
        return super().training_step(batch, index) + self.layer(torch.ones(256)).sum()


def overlapped():
    logging, silent = Overlapped(), Overlapped()
    silent._train, strategy = None, {"grad_sync": "reduce_scatter", "overlap_param_gather": True}
    _, values = fit(logging, strategy, 4)
    fit(silent, strategy, 4)
    return values, *(
        [(busy, now - before) for (_, before), (busy, now) in pairwise(m.launches)] for m in (logging, silent)
    )


def test_logged_values_do_not_queue_behind_overlapped_weights(backend):
    for values, logging, silent in run_ranks(overlapped, 2, backend=backend):
        assert values == [{"x": 10 * index + 0.5} for index in range(4)]
        assert logging == silent
        assert all(in_flight for in_flight, _ in logging)


class Strays(Scripted):
    def on_before_optimizer_step(self, optimizer):
        if (self.global_step, self.global_rank) == (3, 0):
            self.all_gather(torch.ones(()))


@pytest.mark.slow
def test_a_rank_that_strays_between_the_frame_and_the_reduction_is_named():
    report = Ending(2, lambda: hurry() or fit(Strays(train=log_rank))).report()
    assert "Deadlock: rank 0 waits in self.all_gather" in report
    assert line_of(Strays, "all_gather") in report
    assert f"self.log('x') at {line_of(log_rank, 'module.log')}" in report

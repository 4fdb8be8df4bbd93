"""One rank raises or is killed. The others save the last finished step, or say why they cannot."""

import os
import signal
import threading
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import EarlyStopping
from torch.utils.data import DataLoader

from lightning_coll.callbacks import ShardedEMA
from lightning_coll.strategy.resume import rescue, safe_points
from lightning_coll.strategy.watchdog import recovery
from tests.data.kit import Samples, assert_same, rank, world
from tests.harness import launch, report, run_ranks
from tests.resume.faults import Bug, Counting, Fault, Stateful, saved_step, train
from tests.watchdog.drill import hurry, separate_hosts, side_by_side
from tests.watchdog.test_launchers import ROOT, run_script

SHARDED = {"strategy": {"grad_sync": "reduce_scatter"}}


def fail(fault, ranks=2, backend="gloo", before=lambda: None, **options):
    """Returns the console. Every rank must end by itself, and not with 0."""
    outcomes = launch(lambda: before() or train(*fault(), **options), ranks, backend=backend, timeout=90)
    print(report(outcomes))
    assert all(outcome.code for outcome in outcomes)
    raisers = [outcome.output for outcome in outcomes if "    raise Bug" in outcome.output]
    assert not raisers or any(output.rstrip().endswith("Bug: the model's own bug") for output in raisers)
    return "\n".join(outcome.output for outcome in outcomes)


def assert_exact(step, ranks=2, backend="gloo", but=(), **options):
    def compare():
        expected = train(folder="unbroken", **options)
        got = train(resume=True, **options)
        assert_same(got, {name: value for name, value in expected.items() if name not in but}, "resumed")

    assert saved_step() == step
    run_ranks(compare, ranks, backend=backend)


def kill(hook, step, victim):
    return lambda: [Fault(hook, step, [victim], kill=True)]


def bug(hook, step, victim):
    return lambda: [Fault(hook, step, [victim])]


def test_rank_zero_is_killed_and_its_store_with_it():
    console = fail(kill("on_before_backward", 4, 0), 3)
    assert console.count("is writing a rescue checkpoint") == 1
    assert "Rank 1 has saved step 4" in console
    assert "lack the share of rank 0" in console
    assert_exact(4, 3, but=["means"])


@pytest.mark.slow
@side_by_side(
    ("on_train_batch_end", 2, 1, ["means"]),
    ("on_validation_batch_end", 3, 0, ["means"]),
    ("on_train_epoch_start", 3, 1, []),
)
def test_a_kill_between_steps(hook, step, victim, but):
    fail(kill(hook, step, victim), before=separate_hosts)
    assert_exact(step, but=but)


class Failing(Samples):
    def __getitem__(self, index):
        if rank() == 1 and len(self.loaded) == 18 and not Path("run/last.ckpt").exists():
            raise Bug("the model's own bug")
        return super().__getitem__(index)


class Collective(Stateful):
    """Each rank has noise of its own, and its save calls collectives."""

    def __init__(self, loader=lambda: DataLoader(Failing(12 * world()), batch_size=2, shuffle=True)):
        super().__init__(loader, own_noise=True)

    def on_save_checkpoint(self, checkpoint):
        super().on_save_checkpoint(checkpoint)
        checkpoint["ranks"] = self.all_gather(torch.tensor(rank())).tolist()
        dist.all_reduce(torch.ones(1))


@pytest.mark.slow
def test_all_shards_are_reachable_when_a_loader_raises(backend):
    strategy = {"grad_sync": "reduce_scatter", "overlap_param_gather": True, "master_weights": True}
    options = {"strategy": strategy, "precision": "bf16-true", "callbacks": lambda: [ShardedEMA(decay=0.5)]}
    fail(list, backend=backend, model=Collective, **options)
    assert torch.load("run/last.ckpt", weights_only=True)["ranks"] == [0, 1]
    assert_exact(4, backend=backend, model=Collective, **options)


@pytest.mark.slow
def test_a_shard_that_died_leaves_the_periodic_file():
    console = fail(kill("on_before_backward", 5, 1), saver={"every_n_train_steps": 2, "save_last": True}, **SHARDED)
    assert console.count("No rescue checkpoint is written: rank 1 held a shard of the optimizer's state") == 1
    assert saved_step() == 4


class Summing(Stateful):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["seen"] = self.all_gather(torch.tensor(self.seen)).sum()


@pytest.mark.slow
@side_by_side((0, Stateful), (1, Stateful), (1, Summing))
def test_sharded_ranks_of_which_one_still_owes_hooks(victim, model):
    options = {"model": model, "callbacks": lambda: [ShardedEMA(decay=0.5)], **SHARDED}
    console = fail(bug("on_train_batch_end", 2, victim), first=True, **options)
    if model is Summing:
        assert "a hook of the save calls a collective" in console
        assert saved_step() is None
    else:
        assert_exact(2, **options)


class OnRankZero(Counting):
    def count(self, hook):
        if rank() == 0:
            super().count(hook)


class BestOnRankZero(Stateful):
    def __init__(self):
        super().__init__()
        self.best = {"loss": 0.0, "graph": torch.eye(2).to_sparse(), "lock": threading.Lock()}

    def on_train_batch_start(self, *_):
        self.best["loss"] += rank() == 0

    def on_save_checkpoint(self, checkpoint):
        checkpoint["best"] = self.best["loss"]


class OwnBuffer(Stateful):
    def on_train_batch_end(self, outputs, *_):
        self.ends += outputs["loss"]


@pytest.mark.slow
@side_by_side(
    ({"model": BestOnRankZero}, "only rank 0 keeps module/best/loss"),
    ({"model": OwnBuffer}, "only rank 0 keeps the buffer ends"),
    ({"model": partial(Stateful, own_noise=True)}, "values/module/noise/state differs by rank"),
    ({"model": Summing}, "a hook of the save calls a collective"),
    ({"callbacks": lambda: [EarlyStopping("loss_epoch", check_on_train_epoch_end=True)]}, "depends on 'loss'"),
    ({"callbacks": lambda: [OnRankZero()]}, "only rank 0 keeps OnRankZero/calls"),
)
def test_what_died_with_the_rank_is_not_made_up(options, cause):
    assert cause in fail(kill("on_before_backward", 2, 0), **options)
    assert saved_step() is None


class WithMuon(Stateful):
    def configure_optimizers(self):
        return torch.optim.Muon([param for param in self.parameters() if param.ndim == 2], lr=0.01)


MASTERS = {"strategy": {"master_weights": True}, "precision": "bf16-true"}


@pytest.mark.slow
@side_by_side(
    ({**MASTERS, "strategy": {"master_weights": True, "grad_sync": "reduce_scatter"}}, "the master weights"),
    ({"model": WithMuon, **SHARDED}, "the optimizer's state"),
    ({"callbacks": lambda: [ShardedEMA(decay=0.5)]}, "the moving average"),
    (MASTERS, None),
)
def test_each_kind_of_shard_dies_with_its_rank(options, shard):
    console = fail(kill("on_before_backward", 2, 0), **options)
    if shard is None:
        return assert_exact(2, but=["means"], **options)
    assert f"{shard}, which is lost" in console
    assert saved_step() is None


def stuck_device(done):
    """As on a GPU whose stream waits for a collective, before or after the last update."""
    recovery._device_wait = lambda *_, **__: threading.Event().wait
    safe_points.device_event = lambda _: SimpleNamespace(record=lambda: None, query=lambda: done)


@pytest.mark.slow
@side_by_side([True], [False])
def test_only_an_update_that_the_device_had_finished_before_the_abort_counts(done):
    console = fail(kill("on_before_backward", 2, 1), backend="strict", before=partial(stuck_device, done))
    assert saved_step() == (2 if done else None)
    assert ("on its device that was waiting for the lost rank" in console) != done


class Slow(Stateful):
    def on_save_checkpoint(self, checkpoint):
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(1)


@pytest.mark.slow
def test_it_says_when_the_grace_period_runs_out_and_needs_no_watchdog():
    def before():
        rescue.GRACE_S = 0.2
        hurry(linger_s=2)

    console = fail(bug("on_before_backward", 2, 1), before=before, model=Slow, strategy={"hang_timeout_s": None})
    assert "after SIGTERM, and launchers kill at 30 s" in console
    assert saved_step() == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "fault"),
    [([], "killed"), (["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"], "rank_zero_killed")],
)
def test_launchers_leave_the_survivor_time(launcher, fault):
    code, console = run_script(*launcher, ROOT / "examples" / "faults.py", fault, "--devices", 2, "--rescue")
    assert code == 1
    assert "was killed or crashed" in console
    assert saved_step("outputs/faults") == 3

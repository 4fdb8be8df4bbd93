"""``RankZeroCheckpoint``'s background writes, on real ranks and a disk that the test holds up."""

import os
import threading
import time

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils._pytree import tree_leaves

from lightning_coll.callbacks.rank_zero_checkpoint import RankZeroCheckpoint
from lightning_coll.engines.checkpoints import archive
from lightning_coll.engines.checkpoints.background import BackgroundJobs
from lightning_coll.errors import ConfigError
from tests.checkpoints.toy import At, Gate, assert_same, fit, names, read, weights
from tests.harness import launch, run_ranks


def test_jobs_run_in_order_and_a_failure_drops_the_later_ones_until_it_is_raised():
    done, failures, gate = [], [], threading.Event()
    jobs = BackgroundJobs(failures.append)
    for job in (gate.wait, lambda: done.append("written"), lambda: 1 / 0, lambda: done.append("removed")):
        jobs.submit(job)
    held = jobs.succeeded, list(done)
    gate.set()
    with pytest.raises(ZeroDivisionError) as raised:
        jobs.wait()
    assert (held, done, failures) == ((False, []), ["written"], [raised.value])
    jobs.submit(lambda: done.append("again"))
    jobs.wait()
    assert jobs.succeeded and done == ["written", "again"]


class History(pl.Callback):
    """Hands out its own list, which goes on growing."""

    def __init__(self):
        self.steps, self.weights, self.files = [], {}, {}

    def on_train_batch_end(self, trainer, *_):
        self.steps.append(trainer.global_step)
        self.weights[trainer.global_step] = weights(trainer)
        self.files[trainer.global_step] = names("run")

    def state_dict(self):
        return {"steps": self.steps}


class Uploads(CSVLogger):
    def __init__(self):
        super().__init__("logs")
        self.uploaded = []

    def after_save_checkpoint(self, callback):
        self.uploaded.append(read(callback.best_model_path)["global_step"])


def training_goes_on(grad_sync):
    gate, history = Gate(), History()
    saver = RankZeroCheckpoint("run", "{step}", every_n_train_steps=3, save_top_k=-1, save_last=True)
    # Rank 0 gets to the end of step 6's backward pass only once every rank has looked at step 5's files.
    fit(history, saver, At("on_after_backward", 5, gate.open), strategy={"grad_sync": grad_sync}, max_steps=6)
    assert history.files[5] == []
    assert names("run") == ["last.ckpt", "step=3.ckpt", "step=6.ckpt"], "fit returns only when all is on disk"
    for name, step in (("step=3", 3), ("step=6", 6), ("last", 6)):
        checkpoint = read(f"run/{name}.ckpt")
        assert_same(checkpoint["state_dict"], history.weights[step])
        assert checkpoint["callbacks"]["History"]["steps"] == list(range(1, step + 1))
        assert checkpoint["optimizer_states"][0]["state"][0]["step"] == step


@pytest.mark.parametrize("grad_sync", ["all_reduce", "reduce_scatter"])
def test_training_goes_on_and_the_file_holds_the_step_it_names(grad_sync, backend):
    run_ranks(training_goes_on, 2, grad_sync, backend=backend)


def in_order():
    gate, logger, seen = Gate(), Uploads(), []
    gate.open()

    def look(trainer):
        seen.append((names("run"), os.readlink("run/last.ckpt"), list(logger.uploaded)))
        gate.open()

    def hold(trainer):
        trainer.strategy.checkpoints.flush()
        gate.close()

    saver = RankZeroCheckpoint("run", "{step}", every_n_train_steps=3, save_last="link")
    hooks = At("on_train_batch_start", 5, hold), At("on_train_batch_start", 7, look)
    look(fit(saver, *hooks, logger=logger, max_steps=8))
    return seen


def test_removals_links_and_uploads_follow_the_commit():
    assert run_ranks(in_order, 2)[0] == [
        (["last.ckpt", "step=3.ckpt"], "step=3.ckpt", [3]),
        (["last.ckpt", "step=6.ckpt"], "step=6.ckpt", [3, 6]),
    ]


def with_a_slow_disk(grad_sync):
    kept, save = [], archive.save

    def slow(checkpoint, path):
        time.sleep(0.05)
        kept.append([checkpoint["state_dict"], checkpoint["optimizer_states"]])  # so no freed address comes again
        save(checkpoint, path)

    archive.save = slow
    history = History()
    saver = RankZeroCheckpoint("run", "{step}", every_n_train_steps=1, save_top_k=-1, save_last=True)
    fit(history, saver, strategy={"grad_sync": grad_sync}, max_steps=8)
    for step in range(1, 9):
        assert_same(read(f"run/step={step}.ckpt")["state_dict"], history.weights[step])
    return len(kept), len({one.data_ptr() for one in tree_leaves(kept) if torch.is_tensor(one) and one.numel() > 1})


@pytest.mark.parametrize("grad_sync", ["all_reduce", "reduce_scatter"])
def test_saving_faster_than_the_disk_takes_one_snapshot_and_skips_no_file(grad_sync):
    assert run_ranks(with_a_slow_disk, 2, grad_sync) == [(16, 3 * 3), (0, 0)]  # three weights, with two moments each


def beside_stock():
    for number, options in enumerate(
        [
            {"monitor": "val_loss", "save_top_k": 2, "save_last": True},
            {"monitor": "val_loss", "mode": "max", "save_last": "link"},
            {"filename": "same", "save_top_k": -1, "every_n_train_steps": 5},
            {"filename": "same", "save_weights_only": True, "save_last": True},
        ]
    ):
        stock, ours = ModelCheckpoint(f"stock{number}", **options), RankZeroCheckpoint(f"ours{number}", **options)
        fit(stock, ours, max_epochs=2, val_check_interval=3, limit_val_batches=1)
        assert names(ours.dirpath) == names(stock.dirpath) != []
        assert ours.best_model_path.replace(f"ours{number}", f"stock{number}") == stock.best_model_path
        if options.get("save_last"):
            assert read(ours.last_model_path)["global_step"] == 12, "Lightning's may be stale"
        for name in set(names(ours.dirpath)) - {"last.ckpt"}:
            assert_same(read(f"{ours.dirpath}/{name}")["state_dict"], read(f"{stock.dirpath}/{name}")["state_dict"])


def test_it_keeps_the_files_that_model_checkpoint_keeps():
    run_ranks(beside_stock, 2)


def going_bad():
    def spoil(trainer):
        trainer.lightning_module.net[0].bias.data[0] = torch.nan

    saver = RankZeroCheckpoint("run", "{step}", every_n_train_steps=1, save_last=True)
    fit(saver, At("on_train_batch_end", 3, spoil, ranks=[1]), max_steps=5)
    assert saver.best_model_path.endswith("step=2.ckpt")


def test_non_finite_weights_on_any_rank_never_replace_a_good_file():
    first, second = launch(going_bad, 2)
    assert (first.code, second.code) == (0, 0), first.output + second.output
    assert "Not saving step 3: another rank's weights are not finite" in first.output
    assert "Not saving step 5: net.0.bias holds NaN" in first.output
    assert {name: read(f"run/{name}")["global_step"] for name in names("run")} == {"last.ckpt": 2, "step=2.ckpt": 2}


def in_the_foreground():
    history = History()
    fit(history, RankZeroCheckpoint("run", "{step}", every_n_train_steps=1, background="off"), max_steps=3)
    return history.files


def test_background_can_be_turned_off():
    assert run_ranks(in_the_foreground, 2)[0] == {1: [], 2: ["step=1.ckpt"], 3: ["step=2.ckpt"]}
    with pytest.raises(ConfigError, match="background='later'"):
        RankZeroCheckpoint(background="later")

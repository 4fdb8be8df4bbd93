"""Every save through the strategy, on real ranks."""

import asyncio
import json
import os
import resource
import sys
from pathlib import Path

import fsspec
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO, CheckpointIO, TorchCheckpointIO

from lightning_coll.callbacks.rank_zero_checkpoint import RankZeroCheckpoint
from lightning_coll.errors import CheckpointError
from tests.checkpoints.toy import At, Gate, Toy, assert_same, fit, names, read, toy_trainer, weights
from tests.harness import run_ranks

NOBODY = 65534


def every_step(folder, kind=RankZeroCheckpoint, **options):
    return kind(folder, **{"filename": "{step}", "every_n_train_steps": 1, **options})


def on_own_disks():
    disk = Path(f"disk{os.environ['RANK']}")
    disk.mkdir()
    os.chdir(disk)
    written = []
    sys.addaudithook(lambda event, args: written.append(args[0]) if event == "os.rename" else None)
    trainer = fit(max_steps=3)
    trainer.save_checkpoint("after_fit.ckpt")
    resumed = fit(max_steps=3, ckpt_path="after_fit.ckpt")
    assert_same(weights(resumed), weights(trainer))
    fit(every_step("memory://run", save_last=True), max_steps=6)  # this filesystem is private to each process
    from_url = fit(every_step("memory://run", save_last=True), max_steps=8, ckpt_path="last")
    assert from_url.ckpt_path == "memory://run/last.ckpt"
    stored = fsspec.filesystem("memory").find("/run")
    return names("."), stored, len([path for path in written if "disk" in str(path)]), weights(from_url)


def test_only_rank_0_writes_and_its_copy_is_enough_to_resume(backend):
    first, *others = run_ranks(on_own_disks, 3, backend=backend)
    assert first[:3] == (["after_fit.ckpt"], ["/run/last.ckpt", "/run/step=8.ckpt"], 1)
    for other in others:
        assert other[:3] == ([], [], 0)
        assert_same(other[3], first[3])


def across_strategies():
    saver = ModelCheckpoint("stock", monitor="val_loss")
    stock = fit(saver, strategy="ddp", max_epochs=1, limit_val_batches=1)
    saver = RankZeroCheckpoint("stock", monitor="val_loss", save_last=True)
    ours = fit(saver, max_epochs=1, ckpt_path=stock.checkpoint_callback.best_model_path)
    assert saver.best_k_models == stock.checkpoint_callback.best_k_models
    ours.save_checkpoint("ours.ckpt")
    back = fit(strategy="ddp", max_epochs=1, ckpt_path="ours.ckpt")
    for trainer in (ours, back):
        assert trainer.global_step == 6
        assert_same(weights(trainer), weights(stock))
        assert_same(trainer.optimizers[0].state_dict()["state"], stock.optimizers[0].state_dict()["state"])
    assert_same(Toy.load_from_checkpoint("ours.ckpt").state_dict(), weights(stock))


def test_files_pass_to_and_from_stock_ddp():
    run_ranks(across_strategies, 2)
    assert torch.serialization.get_unsafe_globals_in_checkpoint("ours.ckpt") == []
    assert b"lightning_coll." not in Path("ours.ckpt").read_bytes()


def fill_disk(trainer):
    resource.setrlimit(resource.RLIMIT_FSIZE, (6000, resource.RLIM_INFINITY))


def with_a_full_disk(kind):
    sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115  the limit applies to the harness's log too
    saver = every_step("run", kind, every_n_train_steps=2, save_last=True)
    fit(saver, max_steps=2)
    # No later save is due for hours: the failure must not wait for one.
    stop_saving = At("on_train_batch_start", 4, lambda trainer: setattr(saver, "_every_n_train_steps", 10**9))
    trainer = toy_trainer(saver, At("on_train_batch_start", 2, fill_disk), stop_saving, max_epochs=-1)
    with pytest.raises(CheckpointError, match=r"Rank 0 could not write .*run/step=4.ckpt.*File too large"):
        trainer.fit(Toy(), ckpt_path="run/last.ckpt")


@pytest.mark.parametrize("kind", [ModelCheckpoint, RankZeroCheckpoint])
def test_a_full_disk_raises_on_every_rank_and_earlier_files_stay_whole(kind):
    run_ranks(with_a_full_disk, 2, kind)
    assert names("run") == ["last.ckpt", "step=2.ckpt"]
    assert [read(f"run/{name}")["global_step"] for name in names("run")] == [2, 2]


def without_permission():
    trainer = fit(max_steps=1)
    user = os.geteuid()
    os.seteuid(user or NOBODY)  # root may write anywhere
    with pytest.raises(CheckpointError, match=r"Rank 0 could not write .*locked/a.ckpt: PermissionError"):
        trainer.save_checkpoint("locked/a.ckpt")
    os.seteuid(user)
    trainer.save_checkpoint("open/a.ckpt")


def test_a_refused_write_raises_on_every_rank_and_can_be_caught():
    Path("locked").mkdir(0o555)
    run_ranks(without_permission, 2)
    assert (names("locked"), names("open")) == ([], ["a.ckpt"])


class TwoFiles(TorchCheckpointIO):
    """Stands for a plugin that also uploads."""

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        super().save_checkpoint(checkpoint, path)
        Path(f"{path}.json").write_text(json.dumps([checkpoint["global_step"], storage_options]))

    def remove_checkpoint(self, path):
        super().remove_checkpoint(path)
        os.remove(f"{path}.json")


class InMemory(CheckpointIO):
    def __init__(self):
        self.kept = {}

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        self.kept[os.path.basename(path)] = checkpoint

    def load_checkpoint(self, path, map_location=None, weights_only=None):
        return self.kept[path]

    def remove_checkpoint(self, path):
        del self.kept[os.path.basename(path)]


def with_plugins():
    trainer = fit(every_step("two"), plugins=[TwoFiles()], max_steps=3)
    trainer.save_checkpoint("two/mine.ckpt", storage_options={"tier": "cold"})
    assert fit(every_step("two"), plugins=[TwoFiles()], max_steps=3, ckpt_path="last").global_step == 3

    io = InMemory()
    fit(every_step("memory", save_top_k=-1), strategy={"checkpoint_io": io}, max_steps=4)
    assert_same(weights(fit(plugins=[io], max_steps=3, ckpt_path="step=3.ckpt")), weights(trainer))

    gate = Gate()
    saver = every_step("async", ModelCheckpoint, every_n_train_steps=2)
    fit(saver, At("on_train_batch_start", 3, gate.open), plugins=[AsyncCheckpointIO()], max_steps=4)


def test_checkpoint_plugins_keep_working():
    run_ranks(with_plugins, 2)
    assert names("two") == ["mine.ckpt", "mine.ckpt.json", "step=3.ckpt", "step=3.ckpt.json"]
    assert json.loads(Path("two/mine.ckpt.json").read_text()) == [3, {"tier": "cold"}]
    assert names("async") == ["step=4.ckpt"]


class Cancelled(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        raise asyncio.CancelledError  # not an Exception


def test_a_background_write_that_is_cancelled_is_a_failed_write():
    def run():
        with pytest.raises(CheckpointError, match=r"Rank 0 .*step=1.ckpt.*CancelledError"):
            fit(every_step("run"), plugins=[Cancelled()], max_steps=3)

    run_ranks(run, 2)


MODES = [{}, {"compression": "powersgd"}, *({"grad_sync": name} for name in ("reduce_scatter", "local_sgd"))]


def in_the_parent_of_forked_ranks():
    del os.environ["LOCAL_RANK"], os.environ["RANK"]
    for mode in MODES:
        trainer = fit(strategy={"start_method": "fork", **mode}, max_steps=1)
        trainer.save_checkpoint("parent.ckpt")
        assert_same(Toy.load_from_checkpoint("parent.ckpt").state_dict(), weights(trainer))
        assert not torch.equal(trainer.lightning_module.net[0].bias, Toy().net[0].bias)
    failed = toy_trainer(At("on_train_batch_start", 1, lambda _: 1 / 0), strategy={"start_method": "fork"}, max_steps=2)
    with pytest.raises(Exception, match="ZeroDivisionError"):
        failed.fit(Toy())
    with pytest.raises(CheckpointError, match="has none of their training"):
        failed.save_checkpoint("parent.ckpt")


def test_the_parent_of_forked_ranks_saves_their_weights_or_says_that_it_has_none():
    run_ranks(in_the_parent_of_forked_ranks, 1)


def after_the_process_group():
    trainers = [fit(strategy=mode, max_steps=1) for mode in MODES]
    torch.distributed.destroy_process_group()
    for mode, trainer in zip(MODES, trainers, strict=True):
        if trainer.is_global_zero:
            trainer.save_checkpoint("alone.ckpt")
            saved = read("alone.ckpt")
            assert_same(saved["state_dict"], weights(trainer))
            is_sharded = mode.get("grad_sync") == "reduce_scatter"
            assert saved["lightning_coll"].get("partial", False) == is_sharded
            assert len(saved["optimizer_states"][0]["state"]) == (0 if is_sharded else 4)
            os.remove("alone.ckpt")


def test_rank_0_can_save_once_the_script_has_ended_the_process_group():
    run_ranks(after_the_process_group, 2)


def with_no_run():
    for mode in ("all_reduce", "reduce_scatter", "local_sgd", "torch_ddp"):
        trainer, model = toy_trainer(strategy={"grad_sync": mode}), Toy()
        trainer.strategy.connect(model)
        trainer.save_checkpoint(f"{mode}.ckpt")
        assert_same(dict(read(f"{mode}.ckpt")["state_dict"]), dict(model.state_dict()))


def test_a_module_that_was_only_connected_is_saved():
    run_ranks(with_no_run, 1)

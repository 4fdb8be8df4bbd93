"""Verified reads and ``ckpt_path="last"``, on real ranks."""

import os
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner

from lightning_coll.callbacks.rank_zero_checkpoint import RankZeroCheckpoint
from lightning_coll.errors import CheckpointError
from lightning_coll.strategy.lightning_versions import HAS_WEIGHTS_ONLY, weights_only_keyword
from tests.checkpoints.toy import Toy, assert_same, between_fits, fit, flip, names, read, toy_trainer
from tests.harness import launch, run_ranks


class RunsCode:
    def __reduce__(self):
        return os.makedirs, ("code_ran", 0o777, True)


def saver(folder="run", **options):
    return RankZeroCheckpoint(folder, **{"filename": "{step}", "every_n_train_steps": 1, **options})


def make_bad_files():
    good = read("good.ckpt")
    for name in ("flipped", "short"):
        Path(f"{name}.ckpt").write_bytes(Path("good.ckpt").read_bytes())
    flip("flipped.ckpt")
    os.truncate("short.ckpt", 2000)
    torch.save({**good, "lightning_coll": {"version": 99}}, "future.ckpt")
    torch.save({**good, "extra": RunsCode()}, "code.ckpt")
    torch.save([1], "list.ckpt")


def refusals():
    trainer = fit(max_steps=1)
    trainer.save_checkpoint("good.ckpt")
    between_fits(trainer, make_bad_files)
    for path, message in {
        "flipped.ckpt": "flipped.ckpt: it is damaged or truncated",
        "short.ckpt": "short.ckpt: it is damaged or truncated",
        "future.ckpt": "future.ckpt: it has format version 99, .* Upgrade",
        **({"code.ckpt": "code.ckpt: .* pass weights_only=False"} if HAS_WEIGHTS_ONLY else {}),
        "list.ckpt": "list.ckpt holds a list",
        "absent.ckpt": "not found: absent.ckpt",
    }.items():
        with pytest.raises(CheckpointError, match=message):
            fit(max_steps=2, ckpt_path=path)
    with pytest.raises(CheckpointError, match="damaged"):
        toy_trainer(limit_val_batches=1).validate(Toy(), ckpt_path="flipped.ckpt")
    assert not os.path.exists("code_ran")
    toy_trainer(max_steps=2).fit(Toy(), ckpt_path="code.ckpt", **weights_only_keyword(False))
    assert os.path.exists("code_ran")


def test_every_rank_refuses_a_bad_file_by_name():
    run_ranks(refusals, 2)


def falling_back():
    def resume():
        trainer = toy_trainer(saver(save_top_k=0), max_epochs=1, limit_train_batches=0)
        trainer.fit(Toy(), ckpt_path="last")
        return trainer.ckpt_path and os.path.basename(trainer.ckpt_path), trainer.global_step

    assert resume() == (None, 0)
    trainer = fit(saver(save_top_k=-1, save_last=True), max_steps=3)
    assert resume() == ("last.ckpt", 3)
    between_fits(trainer, lambda: (flip("run/last.ckpt"), flip("run/step=3.ckpt")))
    trainer.save_checkpoint("run/weights.ckpt", weights_only=True)
    assert resume() == ("step=2.ckpt", 2)
    between_fits(trainer, lambda: (os.truncate("run/step=2.ckpt", 100), os.truncate("run/step=1.ckpt", 0)))
    with pytest.raises(CheckpointError, match="found checkpoints, but none that can be used"):
        resume()


def test_last_takes_the_newest_whole_file_and_starts_afresh_only_with_none():
    first, second = launch(falling_back, 2)
    assert (first.code, second.code) == (0, 0), first.output + second.output
    passed_over = [line for line in first.output.splitlines() if "passes over" in line]
    for line, name in zip(passed_over[:3], ["weights.ckpt", "last.ckpt", "step=3.ckpt"], strict=True):
        assert name in line


def restarts():
    for steps in (2, 4, 6):
        fit(saver(), max_steps=steps, ckpt_path="last")
        fit(saver("nested", filename="{step}/model"), max_steps=steps, ckpt_path="last")
        logged = fit(saver(None), logger=CSVLogger("logs"), max_steps=steps, ckpt_path="last")
    assert logged.ckpt_path.endswith("version_1/checkpoints/step=4.ckpt")
    fit(saver(), max_steps=7, ckpt_path="run/step=6.ckpt")
    above = saver(".", filename="{step}-{val/loss:.1f}", auto_insert_metric_name=False, save_top_k=0)
    assert fit(above, max_steps=1, ckpt_path="last").ckpt_path is None, "a metric's slash makes no folder"


def test_restarts_find_their_files_and_do_not_pile_them_up():
    run_ranks(restarts, 2)
    assert names("run") == ["step=6.ckpt", "step=7.ckpt"], "only a file that was asked for by name is kept"
    assert [str(path) for path in Path("nested").rglob("*.ckpt")] == ["nested/step=6/model.ckpt"]


class Configuring(Toy):
    def configure_callbacks(self):
        return saver()


@pytest.mark.parametrize("start_method", ["popen", "fork"])
def test_last_is_found_by_a_saver_from_configure_callbacks(start_method):
    def run():
        if start_method == "fork":
            del os.environ["LOCAL_RANK"], os.environ["RANK"]
        for steps in (2, 3):
            fit(model=Configuring(), strategy={"start_method": start_method}, max_steps=steps, ckpt_path="last")

    run_ranks(run, 1)
    assert names("run") == ["step=3.ckpt"], "a fresh start would have left step 2"


def tuning_and_testing():
    model = Toy()
    model.lr = 0.01
    best = RankZeroCheckpoint("run", "{step}", monitor="val_loss", save_last=True)
    trainer = toy_trainer(best, max_epochs=2, limit_val_batches=2, strategy={"grad_sync": "reduce_scatter"})
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    Tuner(trainer).lr_find(model, num_training=4, update_attr=False)
    assert_same(model.state_dict(), before)
    assert names("run") == []
    trainer.fit(model)
    (result,) = trainer.validate(ckpt_path="best", verbose=False)
    assert result["val_loss"] == best.best_model_score.item()
    trainer.validate(ckpt_path="last", verbose=False)
    assert trainer.ckpt_path == best.last_model_path


def test_the_tuner_and_best_read_what_was_written():
    run_ranks(tuning_and_testing, 2)

"""``ckpt_path="last"`` finds a run's own progress, and nobody else's."""

import errno
import os
import shutil
import sys
import tempfile
import uuid
from pathlib import Path
from unittest import mock

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, Logger

from lightning_coll.callbacks import RankZeroCheckpoint
from lightning_coll.engines.checkpoints import archive
from lightning_coll.engines.checkpoints.identity import command_words, describe
from lightning_coll.errors import CheckpointError
from tests.checkpoints.toy import Toy, fit, names, read, toy_trainer
from tests.harness import run_ranks


class Tracker(Logger):
    """Like the W&B and MLflow loggers, it has a new id at each start."""

    name, save_dir, version = "project", "tracked", None

    def __init__(self):
        super().__init__()
        self.version = uuid.uuid4().hex

    def log_hyperparams(self, *args, **kwargs):
        pass

    def log_metrics(self, *args, **kwargs):
        pass


class Saving(Toy):
    def __init__(self, **settings):
        super().__init__()
        self.save_hyperparameters()


class Keeping(Toy):
    def __init__(self, lr=0.1):
        super().__init__()
        self.lr = lr


def start(model=None, saver=None, epochs=1, **options):
    """One start of a script whose epochs have one step. Returns the step that it resumed at."""
    trainer = toy_trainer(saver or RankZeroCheckpoint(), max_epochs=epochs, limit_train_batches=1, **options)
    steps = []
    model = model or Saving()
    model.on_train_batch_start = lambda *_: steps.append(trainer.global_step)
    trainer.fit(model, ckpt_path="last")
    return steps[0]


def used(logger):
    logger.log_hyperparams({"lr": 0.1})
    return logger


def in_job(number):
    os.environ["SLURM_JOB_ID"] = str(number)
    return {"logger": CSVLogger("jobs", version=number)}


def in_dated_folder(day):
    folder = f"outputs/2031-01-0{day}/09-15-5{day}"
    return {"model": Saving(output=folder, max_epochs=day), "logger": CSVLogger(folder)}


def restarts():
    for case, options in {
        "used before fit": lambda _: {"logger": used(CSVLogger("used"))},
        "several, with new ids": lambda _: {"logger": [Tracker(), CSVLogger("second")]},
        "a URL": lambda _: {"logger": CSVLogger("memory://logs")},
        "Lightning's callback on a URL": lambda _: {"saver": ModelCheckpoint("memory://stock", save_last=True)},
        "dated folders": in_dated_folder,
        "a dated version": lambda day: {"logger": CSVLogger("dated", version=f"run_2031010{day}_091500")},
        "resubmitted": lambda number: in_job(1000 + number),
    }.items():
        assert [start(epochs=number, **options(number)) for number in (1, 2)] == [0, 1], case

    def with_dated_dirpath(day, job, restarts):
        os.environ.update(SLURM_JOB_ID=job, SLURM_RESTART_COUNT=restarts)
        return start(saver=RankZeroCheckpoint(f"runs/2031-01-0{day}/09-15-00"), epochs=day)

    starts = [(1, "70", "0"), (2, "70", "1"), (3, "71", "1"), (4, "71", "0")]
    assert [with_dated_dirpath(*one) for one in starts] == [0, 1, 0, 0], "only a requeue looks beyond its dirpath"

    folder = RankZeroCheckpoint("memory://logs/lightning_logs/version_0/checkpoints", save_top_k=0)
    assert start(saver=folder, epochs=2) == 1, "an earlier start's files stay"
    failure = OSError(errno.ESTALE, "Stale file handle")
    with mock.patch("os.scandir", side_effect=failure), pytest.raises(CheckpointError, match="Stale file handle"):
        start(logger=Tracker())


def test_a_restart_goes_on_whatever_its_new_folder():
    run_ranks(restarts, 1)


def experiments():
    def refused(cause, *arguments, **options):
        with pytest.raises(CheckpointError, match=f"{cause}.*dirpath"):
            start(*arguments, **options)

    for logger in (lambda: False, lambda: CSVLogger("logs")):
        assert [start(kind(), logger=logger(), epochs=epochs) for kind, epochs in ((Saving, 1), (Keeping, 2))] == [0, 0]
        assert start(Saving(), logger=logger(), epochs=3) == 1
    refused("hparams.lr", Saving(lr=0.5))
    refused("model.lr", Keeping(lr=0.5))
    other_layers = Saving()
    other_layers.net[1] = torch.nn.ReLU()
    refused("model.layers", other_layers)
    refused("seed", strategy={"seed": 8})
    with mock.patch.object(sys, "argv", [*sys.argv, "--data", "dogs"]):
        refused("command.arguments")

    assert start(Saving(lr=1), logger=CSVLogger("named", version="a")) == 0
    assert start(Saving(lr=2), logger=CSVLogger("named", version="b")) == 0
    refused("the logger's version", Saving(lr=2), logger=CSVLogger("named", version="c"))

    for kind in (RankZeroCheckpoint, ModelCheckpoint):
        folder = kind.__name__
        assert start(Saving(lr=1), kind(folder, save_last=True)) == 0
        assert start(Saving(lr=2), kind(folder, save_last=True), epochs=2) == 1, "dirpath settles it"
        refused("saved by a Saving, not a Keeping", Keeping(), kind(folder, save_last=True))


def test_experiments_in_one_folder_keep_apart_or_ask_for_dirpath():
    run_ranks(experiments, 1)


def in_slurm_job(job, restarts):
    os.environ.update(SLURM_JOB_ID=str(job), SLURM_RESTART_COUNT=str(restarts))


def test_a_requeued_job_goes_on_though_it_draws_a_setting_anew():
    def run():
        for restarts in range(3):
            in_slurm_job(70, restarts)
            assert start(Saving(name=uuid.uuid4().hex), strategy={"seed": restarts}, epochs=restarts + 1) == restarts
        # A second experiment of this start, one of another job, and one of another command in this job.
        for job, restarts, words in ((70, 2, []), (71, 3, []), (70, 3, ["--lr=2"])):
            in_slurm_job(job, restarts)
            with mock.patch.object(sys, "argv", [*sys.argv, *words]), pytest.raises(CheckpointError, match="dirpath"):
                start(Saving(name="other"), epochs=9)

    run_ranks(run, 1)


@pytest.mark.parametrize("dirpath", ["outputs/2031-01-0{day}/09-15-00.12345{day}/checkpoints", "jobs/{job}"])
def test_a_requeued_job_takes_its_own_folder_and_no_other_jobs(dirpath):
    def run():
        steps = []
        for day, job, restarts in ((1, 70, 0), (2, 70, 1), (3, 71, 1)):
            in_slurm_job(job, restarts)
            steps.append(start(saver=RankZeroCheckpoint(dirpath.format(day=day, job=job)), epochs=day))
        assert steps == [0, 1, 0]

    run_ranks(run, 1)


def test_a_restart_may_have_another_host_and_scratch_folder():
    def run():
        for number in range(2):
            in_slurm_job(job := 123450 + number, 0)
            with mock.patch("socket.gethostname", return_value=(host := f"node{number}.cluster")):
                model = Saving(cache=tempfile.mkdtemp(dir="."), data=f"/scratch/{job}/set", tag=f"on {host}")
                assert start(model, epochs=number + 1) == number

    run_ranks(run, 1)


def test_a_trainer_goes_on_with_its_own_module_after_a_change():
    def run():
        trainer = fit(RankZeroCheckpoint(), model=(model := Saving(lr=1)), max_epochs=1, ckpt_path="last")
        model.hparams.lr, trainer.fit_loop.max_epochs = 2, 2
        trainer.fit(model, ckpt_path="last")
        assert trainer.ckpt_path.endswith("epoch=0-step=12.ckpt")
        with pytest.raises(CheckpointError, match="dirpath"):
            trainer.fit(Saving(lr=3), ckpt_path="last")

    run_ranks(run, 1)


class NetConfig:
    def __init__(self, lr):
        self.lr = lr


def test_experiments_differ_in_config_objects_in_their_layers_options_and_in_counts_of_steps():
    def model(lr=1, dropout=0.2, num_steps=1):
        made = Keeping({"config": NetConfig(lr), "sampler": {"num_steps": num_steps}})
        made.net[2].p = dropout
        return made

    def run():
        assert start(model()) == 0
        for change in ({"lr": 2}, {"dropout": 0.5}, {"num_steps": 2}):
            with pytest.raises(CheckpointError, match="dirpath"):
                start(model(**change), epochs=2)
        assert start(model(), epochs=2) == 1

    run_ranks(run, 1)


def after_an_upgrade():
    fit(ModelCheckpoint(), strategy="ddp", model=Saving(), logger=CSVLogger("logs"), max_steps=2)
    os.mkdir("logs/lightning_logs/version_0/checkpoints/sharded.ckpt")  # as FSDP and DeepSpeed write them
    assert start(logger=CSVLogger("logs")) == 0, "under ddp, no restart would have taken that file either"
    (path,) = Path("logs/lightning_logs/version_1/checkpoints").iterdir()
    checkpoint = read(path)
    del checkpoint["lightning_coll"]["run"]  # as in format 1
    archive.save(checkpoint, str(path))
    with pytest.raises(CheckpointError, match=r"hparams\.lr"):
        start(Saving(lr=1), logger=CSVLogger("logs"))
    assert start(logger=CSVLogger("logs"), epochs=2) == 1


def test_files_that_name_no_run_are_judged_by_their_hyperparameters():
    run_ranks(after_an_upgrade, 1)


class Worsening(Toy):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", [2.0, 1.0, 4.0, 5.0, 6.0, 0.5][self.current_epoch], sync_dist=True)


def with_a_monitor():
    def go_on(epochs, folder=None, ckpt_path="last", logs="logs", **options):
        saver = RankZeroCheckpoint(folder, "{epoch}", monitor="val_loss", **options)
        limits = {"max_epochs": epochs, "limit_train_batches": 1, "limit_val_batches": 1}
        trainer = fit(saver, model=Worsening(), logger=CSVLogger(logs), ckpt_path=ckpt_path, **limits)
        trainer.strategy.barrier()
        assert read(saver.last_model_path)["global_step"] == epochs
        return os.path.relpath(saver.best_model_path), saver.best_model_score.item()

    best = "logs/lightning_logs/version_0/checkpoints/epoch=1.ckpt"
    assert go_on(3) == go_on(4) == (best, 1)
    assert go_on(5, ckpt_path="logs/lightning_logs/version_1/checkpoints/last.ckpt", save_last=True) == (best, 1)

    assert go_on(3, "here", save_last="link") == ("here/epoch=1.ckpt", 1)
    if os.environ["RANK"] == "0":
        shutil.move("here", "there")
    assert go_on(4, "there", save_last="link") == ("there/epoch=1.ckpt", 1)
    assert go_on(6, "there", save_last="link") == ("there/epoch=5.ckpt", 0.5)


def test_with_a_monitor_neither_the_newest_training_nor_the_best_file_is_lost():
    run_ranks(with_a_monitor, 2)
    assert names("there") == ["epoch=5.ckpt", "last.ckpt"]


def test_a_restart_may_change_how_long_and_where_it_trains():
    words = ["--lr", "1", "--max-epochs", "9", "--resume", "--seed=2", "trainer.devices=8", "warmup_steps=3"]
    assert command_words(words) == ["--lr", "1", "--seed=2", "warmup_steps=3"]
    first, second = (
        describe([Toy], {"hparams": {"cfg": {"epochs": number, "net": object(), "width": number, "key": "hidden"}}})
        for number in (1, 2)
    )
    assert first.differences(second, ["hparams"]) == ["hparams.cfg.width"]
    assert "hidden" not in repr(first)

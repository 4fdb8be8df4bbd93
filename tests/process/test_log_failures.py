"""What a rank's file holds when the rank dies, and what a full disk costs."""

import faulthandler
import logging.config
import os
import re
import signal
import sys
from pathlib import Path

import lightning.pytorch as pl
import pytest
from lightning.pytorch.loggers import CSVLogger

from lightning_coll import CollStrategy, get_logger
from lightning_coll.callbacks import RankLogging
from tests.harness import launch, make_trainer
from tests.process.models import Tiny


@pytest.mark.parametrize("where", ["training_step", "prepare_data"])
def test_the_fatal_traceback_is_in_the_file(where):
    def fail(*_):
        get_logger("app").info("last words")
        raise KeyError("the cause")

    def run():
        module = Tiny(fail)
        if where == "prepare_data":
            module.prepare_data = fail
        make_trainer(max_steps=1, callbacks=[RankLogging()]).fit(module)

    (outcome,) = launch(run, 1)
    assert outcome.code == 1
    text = Path("rank0.log").read_text()
    assert text.index("last words") < text.index("in fail\n") < text.index("KeyError: 'the cause'")
    assert "This rank failed" not in outcome.output


def test_the_traceback_is_kept_when_the_script_has_disabled_loggers():
    def run():
        logging.config.dictConfig({"version": 1})  # by default it disables every logger that exists
        make_trainer(max_steps=1, callbacks=[RankLogging()]).fit(Tiny(lambda module: 1 / 0))

    assert launch(run, 1)[0].code == 1
    assert "ZeroDivisionError" in Path("rank0.log").read_text()


@pytest.mark.parametrize("full", ["rank0.log", "metrics.csv", "hparams.yaml", "job.log", "stdout", "all"])
def test_a_full_log_disk_costs_one_warning(full):
    def speak(module):
        get_logger("app").info("%s", "words " * 2000)
        module.log("value", 1.0)
        print("progress", flush=True)

    def run():
        logger = CSVLogger(".", name="", version="", flush_logs_every_n_steps=1)
        assert logger.experiment
        for name in ("rank0.log", "metrics.csv", "hparams.yaml", "job.log", "stdout"):
            if full in (name, "all"):
                os.symlink("/dev/full", name)
        logging.getLogger().addHandler(logging.FileHandler("job.log"))
        sys.stdout = open("stdout", "w")  # noqa: SIM115
        try:
            trainer = make_trainer(max_steps=3, logger=logger, log_every_n_steps=1, callbacks=[RankLogging()])
            module = Tiny(speak)
            module.save_hyperparameters({"width": 1})
            trainer.fit(module)
        finally:
            sys.stdout = sys.stderr
        return trainer.global_step

    (outcome,) = launch(run, 1)
    assert (outcome.code, outcome.value) == (0, 3), outcome.output.replace("words ", "")
    assert outcome.output.count("No space left") == 1 and "Traceback" not in outcome.output


def test_basic_config_in_a_hook_loses_no_file():
    def speak(module):
        logging.basicConfig(filename="own.log")
        logging.getLogger("app").warning("kept")

    def run():
        logging.getLogger().handlers.clear()
        make_trainer(max_steps=1, callbacks=[RankLogging()]).fit(Tiny(speak))

    assert launch(run, 1)[0].code == 0
    assert "kept" in Path("own.log").read_text() and "kept" in Path("rank0.log").read_text()


def test_a_crash_loses_no_line_and_leaves_its_stack():
    def crash(module):
        get_logger("app").info("last words")
        os.kill(os.getpid(), signal.SIGSEGV)

    def run():
        faulthandler.disable()
        make_trainer(max_steps=1, callbacks=[RankLogging()]).fit(Tiny(crash))

    assert launch(run, 1)[0].code == -signal.SIGSEGV
    assert re.search(r"last words.*Segmentation fault.* in crash", Path("rank0.log").read_text(), re.S)


def test_a_rank_that_lightning_forked_writes_its_traceback_too():
    def fail(module):
        if module.global_rank == 1:
            raise KeyError("the cause")

    def run():
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "NODE_RANK"):
            del os.environ[name]
        strategy = CollStrategy(start_method="fork", pin_cpus=False)
        trainer = pl.Trainer(strategy=strategy, accelerator="cpu", devices=2, logger=False, callbacks=[RankLogging()])
        trainer.fit(Tiny(fail))

    assert launch(run, 1)[0].code != 0
    assert re.search(
        r"This rank failed at step 0.*in fail\n.*KeyError: 'the cause'", Path("rank1.log").read_text(), re.S
    )

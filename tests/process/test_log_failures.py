"""What a rank's file holds when the rank dies."""

import faulthandler
import logging.config
import os
import re
import signal
from pathlib import Path

import lightning.pytorch as pl
import pytest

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

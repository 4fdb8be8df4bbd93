"""What the checkpoint adapter and ``CheckpointBase`` take for granted about Lightning."""

import inspect

import pytest
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from lightning_coll.strategy.lightning_subclasses import CheckpointBase, makes_own_link, own_last_files
from lightning_coll.strategy.loop_events import LoopEvents, Order
from lightning_coll.strategy.patches import Patches
from tests.checkpoints.toy import Toy, names
from tests.harness import run_ranks
from tests.versions import SAFELY

OVERRIDES = [name for name, value in vars(CheckpointBase).items() if getattr(value, "__override__", False)]


@pytest.mark.parametrize("name", OVERRIDES)
def test_each_override_has_lightnings_parameters(name):
    ours, theirs = (inspect.signature(getattr(kind, name)).parameters for kind in (CheckpointBase, ModelCheckpoint))
    assert list(ours) == list(theirs)


def test_a_logger_shows_whether_it_numbers_its_own_runs():
    assert (CSVLogger("logs")._version, CSVLogger("logs", version=3)._version) == (None, 3)
    logger = CSVLogger("logs")
    assert logger._experiment is None
    logger.log_hyperparams({})
    assert (logger._version, logger._experiment is None) == (0, False)
    assert Callback()._legacy_state_key is Callback


def stock_trainer(*callbacks, steps):
    return Trainer(accelerator="cpu", callbacks=list(callbacks), max_steps=steps, logger=False, limit_val_batches=0)


def with_stock_lightning():
    links, asked = [], []

    def link(stock, trainer, target, path):
        links.append((path[-9:], target[-11:]))

    def choose(read, path, **options):
        asked.append((path, options))
        read("run/step=1.ckpt", **options)

    saver = ModelCheckpoint("run", "{step}", every_n_train_steps=1, save_top_k=-1, save_last="link")
    trainer = stock_trainer(saver, steps=2)
    LoopEvents(trainer, Patches()).link_last.around(Order.CHECKPOINTS, link)
    trainer.fit(Toy())
    assert links[:2] == [("last.ckpt", "step=1.ckpt"), ("last.ckpt", "step=2.ckpt")]
    assert names("run") == ["step=1.ckpt", "step=2.ckpt"]

    trainer = stock_trainer(saver := ModelCheckpoint("other", save_last=True), steps=2)
    LoopEvents(trainer, Patches()).read_checkpoint.around(Order.CHECKPOINTS, choose)
    trainer.fit(Toy(), **SAFELY)
    assert (asked, trainer.ckpt_path) == ([(None, SAFELY)], "run/step=1.ckpt")
    assert not makes_own_link(saver) and own_last_files(saver, trainer) is None
    assert saver._find_last_checkpoints(trainer) == {saver.last_model_path}


def test_links_and_the_choice_of_a_file_pass_through_the_patched_names():
    run_ranks(with_stock_lightning, 1)

"""On a release of Lightning that lacks a private name which we use, the user is told which."""

import runpy

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loops import _TrainingEpochLoop, fetchers
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector
from lightning.pytorch.utilities import CombinedLoader

from lightning_coll import ConfigError
from lightning_coll.strategy import lightning_check, lightning_names
from tests.harness import make_trainer


@pytest.fixture(autouse=True)
def classes_read_anew():
    lightning_check._names_in_methods.cache_clear()
    yield
    lightning_check._names_in_methods.cache_clear()


def test_the_trainer_is_refused_with_all_that_is_missing(monkeypatch):
    make_trainer()
    lightning_check._names_in_methods.cache_clear()
    monkeypatch.delattr(_TrainingEpochLoop, "_on_before_fetch")  # replaced
    monkeypatch.delattr(_TrainingEpochLoop, "_should_accumulate")  # called
    monkeypatch.delattr(ModelCheckpoint, "_remove_checkpoint")  # overridden
    monkeypatch.delattr(CombinedLoader, "_state_dicts")
    monkeypatch.setattr(ModelCheckpoint, "_save_checkpoint", lambda self, trainer, filepath, new: None)
    monkeypatch.setattr(_SignalConnector, "__init__", lambda self, trainer: None)  # sets an attribute that we write
    for method in ("__init__", "_register_ddp_hooks"):  # all that know of the communication hook
        stock = vars(DDPStrategy)[method]
        monkeypatch.setattr(DDPStrategy, method, lambda *args, stock=stock, **kwargs: stock(*args, **kwargs))
    with pytest.raises(ConfigError, match=r"cannot run on \w*lightning 2\.") as refusal:
        make_trainer()
    assert str(refusal.value).partition("changed: ")[2].partition(". Upgrade")[0].split("; ") == [
        "CombinedLoader._state_dicts",
        "DDPStrategy._ddp_comm_hook",
        "DDPStrategy._ddp_comm_wrapper",
        "ModelCheckpoint._remove_checkpoint",
        "the parameters of ModelCheckpoint._save_checkpoint",
        "trainer._signal_connector.received_sigterm",
        "trainer.fit_loop.epoch_loop._on_before_fetch",
        "trainer.fit_loop.epoch_loop._should_accumulate",
    ]
    make_trainer("auto")  # a program that does not use us is left alone


def test_a_name_that_is_missing_at_import_is_named(monkeypatch):
    monkeypatch.delattr(fetchers, "_DataLoaderIterDataFetcher")
    with pytest.raises(ImportError, match=r"cannot run on .*_DataLoaderIterDataFetcher.*Upgrade"):
        runpy.run_path(lightning_names.__file__)

"""What the training data path takes for granted in Lightning's fit loop."""

import lightning.pytorch as pl
import pytest
from torch.utils.data import DataLoader

from lightning_coll.strategy.data import training_loop
from lightning_coll.strategy.data.random_streams import RandomStreams
from tests.data.kit import Model, Samples, Validated, fit, stock_trainer
from tests.harness import run_ranks


def test_setting_up_loads_nothing_and_no_batch_is_loaded_ahead():
    class Noting(Model):
        def on_train_epoch_start(self):
            self.trace.append(len(samples.loaded))

    def run():
        fit(model := Noting(lambda: DataLoader(samples)), limit_train_batches=2)
        return model.trace

    samples = Samples(3)
    assert run_ranks(run, 1) == [[0, (0, [0]), (0, [1]), 2, (1, [0]), (1, [1])]]


def test_streams_begin_right_before_the_hooks_that_they_are_for(monkeypatch):
    hooks = ("on_train_epoch_start", "on_train_batch_start", "on_before_optimizer_step", "on_validation_start")
    events = []
    noting = {hook: lambda *_, hook=hook: events.append(hook) for hook in (*hooks, "on_train_epoch_end")}
    monkeypatch.setattr(RandomStreams, "begin", lambda _, name: events.append(name))

    def run():
        fit(
            Validated(lambda: DataLoader(Samples(1))),
            max_epochs=1,
            callbacks=[type("Noting", (pl.Callback,), noting)()],
        )
        return events[events.index("on_train_epoch_start") - 1 :]

    assert run_ranks(run, 1)[0] == [
        *("epoch start", "on_train_epoch_start"),
        *("batch", "on_train_batch_start", "step"),
        *("update", "on_before_optimizer_step"),
        *("validation", "on_validation_start", "after validation"),
        *("epoch end", "on_train_epoch_end"),
    ]


@pytest.mark.parametrize(("length", "unit", "trained", "validations"), [(6, 1, 6, 2), (6, 2, 6, 3), (4, 1, 4, 2)])
def test_the_loop_follows_a_new_epoch_length(length, unit, trained, validations):
    class Shortened(Validated):
        def on_train_epoch_start(self):
            training_loop.EpochLength().tell(self.trainer, length, unit)

    model = Shortened(lambda: DataLoader(Samples(8)))
    stock_trainer(max_epochs=1, val_check_interval=0.5).fit(model)
    assert (len(model.trace), model.validations) == (trained, validations)

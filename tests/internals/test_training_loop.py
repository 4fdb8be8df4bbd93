"""What the training data path takes for granted in Lightning's fit loop, checked with a stock strategy."""

import lightning.pytorch as pl
import pytest
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader

from lightning_coll.comm.control import ControlChannel
from lightning_coll.engines.data.feed import Feed
from lightning_coll.engines.data.order import Plan
from lightning_coll.engines.data.source import Source
from lightning_coll.strategy.internals import training_loop
from lightning_coll.strategy.patches import Patches
from tests.data.kit import Model, Samples, Validated
from tests.metrics.scripted import plain_trainer

PLAN = Plan(seed=0, epoch=0, rank=0, world=1)


def test_the_loop_trains_on_what_the_feed_gives_and_setting_up_loads_nothing():
    trainer, patches, events = plain_trainer(max_epochs=2), Patches(), []
    samples = Samples(3)
    feed = Feed([Source(DataLoader(samples), PLAN, 0)], "min_size", 2, ControlChannel((0,), None), set())

    def make_feed(mode):
        events.append(mode)
        return feed

    def open_feed():
        events.append(f"open after {len(samples.loaded)}")
        feed.open(PLAN, 1)
        return feed

    def end_feed(whole):
        events.append(f"whole: {whole}")
        feed.end_epoch(whole)

    training_loop.feed_the_loop(trainer, patches, lambda: 0, make_feed)
    training_loop.around_epochs(trainer, patches, open_feed, end_feed)
    model = Model(lambda: CombinedLoader({"ignored": DataLoader(Samples(9))}, "max_size"))
    trainer.fit(model)
    assert events == ["max_size", "open after 0", "whole: True", "open after 2", "whole: True"]
    assert model.trace == [(0, [0]), (0, [1]), (1, [0]), (1, [1])]


def test_streams_begin_right_before_the_hooks_that_they_are_for():
    hooks = ("on_train_epoch_start", "on_train_batch_start", "on_before_optimizer_step", "on_validation_start")
    events = []
    noting = {hook: lambda *_, hook=hook: events.append(hook) for hook in (*hooks, "on_train_epoch_end")}
    trainer = plain_trainer(max_epochs=1, callbacks=[type("Noting", (pl.Callback,), noting)()])
    training_loop.mark_streams(trainer, Patches(), events.append)
    trainer.fit(Validated(lambda: DataLoader(Samples(1))))
    assert events[events.index("on_train_epoch_start") - 1 :] == [
        *("epoch start", "on_train_epoch_start"),
        *("batch", "on_train_batch_start"),
        *("update", "on_before_optimizer_step"),
        *("validation", "on_validation_start"),
        *("epoch end", "on_train_epoch_end"),
    ]


@pytest.mark.parametrize(("length", "unit", "trained", "validations"), [(6, 1, 6, 2), (6, 2, 6, 3), (4, 1, 4, 2)])
def test_the_loop_follows_a_new_epoch_length(length, unit, trained, validations):
    class Shortened(Validated):
        def on_train_epoch_start(self):
            training_loop.set_epoch_length(self.trainer, length, unit)

    model = Shortened(lambda: DataLoader(Samples(8)))
    plain_trainer(max_epochs=1, val_check_interval=0.5).fit(model)
    assert (len(model.trace), model.validations) == (trained, validations)

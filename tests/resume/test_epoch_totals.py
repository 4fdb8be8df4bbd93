"""Lightning's store of a training epoch's logged values, checked with a stock strategy."""

import pytest
from torch.utils.data import DataLoader

from lightning_coll.strategy.loop_events import LoopEvents
from lightning_coll.strategy.patches import Patches
from lightning_coll.strategy.resume.epoch_totals import EpochTotals
from tests.data.kit import Model, Samples, stock_trainer


class Logging(Model):
    def __init__(self, values, saved=(), **options):
        super().__init__(lambda: DataLoader(Samples(len(values))))
        self.values, self.saved, self.options = values, saved, options

    def on_train_start(self):
        self.totals = EpochTotals(LoopEvents(self.trainer, Patches()))
        self.totals.resume(self.saved, same_ranks=True)

    def training_step(self, batch, batch_idx):
        for how in ("mean", "sum", "max", "min") if self.values[batch_idx] else ():
            self.log(how, self.values[batch_idx], on_epoch=True, reduce_fx=how, batch_size=2, **self.options)
        return self.loss(batch)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx == len(self.values) - 1:
            self.totals.flush()
            self.read = self.totals.read()


def epoch(*arguments, **options):
    trainer, model = stock_trainer(max_epochs=1), Logging(*arguments, **options)
    trainer.fit(model)
    return model.read, [trainer.callback_metrics[f"{how}_epoch"].item() for how in ("mean", "sum", "max", "min")]


@pytest.mark.parametrize(("rest", "expected"), [([7.0], [4, 16, 7, 1]), ([None], [3, 9, 6, 1])])
def test_saved_totals_join_those_of_the_resumed_part(rest, expected):
    saved = [epoch([1.0, 2.0])[0], epoch([6.0])[0]]
    assert epoch(rest, saved, prog_bar=True)[1] == expected

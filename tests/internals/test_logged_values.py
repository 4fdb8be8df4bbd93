"""What we rely on in Lightning's store of logged values, with the other ranks played by the test."""

import pickle

import torch
from lightning.pytorch.strategies import SingleDeviceStrategy
from torchmetrics import SumMetric

from lightning_coll.strategy.internals import meeting_points
from lightning_coll.strategy.internals.logged_values import Ledger, active_store, stores
from lightning_coll.strategy.patches import Patches
from tests.metrics.scripted import Recorder, Scripted, numbers, plain_trainer


class Distributed(SingleDeviceStrategy):
    is_distributed = True  # or Lightning ignores sync_dist


def validate(step, after_step, after_epoch):
    logger, patches = Recorder(), Patches()
    trainer = plain_trainer(strategy=Distributed(), logger=logger, use_distributed_sampler=False)
    ledger = Ledger(trainer, stores(trainer)[2])
    ledger.attach(patches, lambda hook: None, lambda on_step: None)
    meeting_points.after_batch_hooks(trainer, patches, lambda: after_step(ledger))
    meeting_points.around_epoch_hooks(trainer, patches, lambda: None, lambda: after_epoch(ledger))
    (results,) = trainer.validate(Scripted(step, total=SumMetric()), numbers(3, 2), verbose=False)
    return results, logger


def log_everything(module, batch, batch_idx):
    assert active_store(module.trainer) is stores(module.trainer)[2]
    module.total.update(batch)
    module.log("total", module.total)
    module.log("mean", batch.float().mean(), sync_dist=True, on_step=True)
    module.log("local", 1.0)


def test_own_values_are_listed_and_published_ones_reach_a_rank_that_logged_nothing():
    steps, epochs = [], []
    validate(
        log_everything,
        lambda ledger: steps.append(ledger.step_entries()),
        lambda ledger: epochs.append(ledger.epoch_entries(with_objects=True)),
    )
    assert [(float(entry.value), entry.weight) for (entry,) in steps] == [(0.5, 2), (2, 1)]
    (total, mean), news = epochs[0]
    assert news
    assert (total.value, float(mean.value), int(mean.weight)) == (None, 1, 3)

    step, total, mean = pickle.loads(pickle.dumps([steps[0][0].label, total.label, mean.label]))
    results, logger = validate(
        lambda module, batch, _: module.total.update(batch + 1),
        lambda ledger: ledger.publish([(step, torch.tensor(7.0))]),
        lambda ledger: ledger.publish([(total, None), (mean, torch.tensor(8.0))]),
    )
    assert results == {"mean_epoch": 8, "total": 6}
    assert logger.column("mean_step") == [7, 7]

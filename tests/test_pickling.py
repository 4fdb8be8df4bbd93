"""A loader's spawned worker gets a copy of the whole Trainer if its collate_fn is a method of the DataModule."""

import pickle

import lightning.pytorch as pl
import pytest
from lightning.pytorch.demos.boring_classes import BoringDataModule, BoringModel

from lightning_coll.callbacks import default_callbacks
from tests.harness import make_trainer, run_ranks


class Copier(pl.Callback):
    def __init__(self):
        self.seen = []

    def copy(self, trainer, *_):
        twin = pickle.loads(pickle.dumps(trainer.datamodule)).trainer
        self.seen.append((twin.global_rank, twin.world_size, twin.global_step == trainer.global_step))

    on_train_epoch_start = on_train_batch_end = on_validation_batch_start = on_test_batch_start = copy


def run(strategy):
    copier = Copier()
    limits = {"limit_train_batches": 2, "limit_val_batches": 1, "limit_test_batches": 1}
    trainer = make_trainer(strategy, max_epochs=2, callbacks=[*default_callbacks(), copier], **limits)
    trainer.fit(BoringModel(), BoringDataModule())
    trainer.test(BoringModel(), BoringDataModule())
    return copier.seen


@pytest.mark.parametrize(
    "strategy",
    [
        {"grad_sync": "reduce_scatter", "overlap_param_gather": True},
        {"deterministic": "invariant", "micro_batches_per_step": 2},
        {"grad_sync": "local_sgd"},
        {"grad_sync": "torch_ddp"},
    ],
    ids=str,
)
def test_the_trainer_pickles_in_mid_run(strategy):
    for rank, seen in enumerate(run_ranks(run, 2, strategy)):
        assert len(seen) >= 7
        assert set(seen) == {(rank, 2, True)}

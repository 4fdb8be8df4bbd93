"""Loaders in which only some ranks have batches."""

import lightning.pytorch as pl
from torch.utils.data import DataLoader

from tests.harness import make_trainer, run_ranks
from tests.metrics.scripted import Scripted, Stream, numbers


class Counter(pl.Callback):
    batches = 0

    def on_validation_batch_start(self, *_, dataloader_idx=0):
        self.batches += 1


def log_size(module, batch, batch_idx):
    module.log("size", float(len(batch)), sync_dist=True, reduce_fx="sum")


def empty_loaders():
    trainer = make_trainer(callbacks=[counter := Counter()])
    sizes = [(0, 0, 3, 0, 0, 1, 0, 0), (1, 2, 1, 0, 4, 1, 5, 6)][trainer.global_rank]
    loaders = [DataLoader(Stream(range(size)), batch_size=8) for size in sizes]
    results = trainer.validate(Scripted(log_size), loaders, verbose=False)

    model = Scripted()
    model.allow_zero_length_dataloader_with_multiple_devices = True
    trainer = make_trainer(use_distributed_sampler=False)
    nobody = trainer.test(model, numbers(0), verbose=False), trainer.predict(model, numbers(0))
    own = numbers(trainer.global_rank)
    return results, counter.batches, nobody, (trainer.test(model, own, verbose=False), len(trainer.predict(model, own)))


def test_a_rank_passes_through_loaders_without_a_batch_and_skips_a_loop_only_if_all_do():
    sums = [{f"size/dataloader_idx_{at}": size} if size else {} for at, size in enumerate((1, 2, 4, 0, 4, 2, 5, 6))]
    assert run_ranks(empty_loaders, 2) == [(sums, 2, ([], None), ([{}], 0)), (sums, 7, ([], None), ([{}], 1))]

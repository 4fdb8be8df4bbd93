"""Which samples each rank trains on."""

import itertools

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import CombinedLoader
from packaging.version import Version
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, Sampler, WeightedRandomSampler

from lightning_coll.engines.data.order import Plan, SampleOrder
from lightning_coll.errors import ConfigError
from tests.data.kit import (
    Buckets,
    Model,
    Samples,
    Stream,
    Validated,
    check_resumes,
    fit,
    logged,
    rank,
    shuffled,
    with_text,
)
from tests.harness import run_ranks


def batches(loader, **options):
    model = Model(lambda: loader)
    fit(model, **{"max_epochs": 1, **options})
    return [numbers for _, numbers in model.trace]


def dealt(order, world):
    plans = [Plan(seed=0, epoch=0, rank=rank, world=world) for rank in range(world)]
    return [[order.deal(plan, done) for done in range(order.rounds(plan))] for plan in plans]


def test_every_sample_is_dealt_with_no_more_padding_than_under_ddp():
    for count, size, world in itertools.product(range(1, 20), (1, 2, 3, 5), (1, 2, 3, 4)):
        ranks = dealt(SampleOrder(range(count), size), world)
        stock = BatchSampler(DistributedSampler(range(count), world, 0), size, drop_last=False)
        assert all([len(batch) for batch in own] == [len(batch) for batch in stock] for own in ranks)
        assert {number for own in ranks for batch in own for number in batch} == set(range(count))


def test_the_order_asked_for_is_kept():
    def run():
        return [
            batches(DataLoader(Samples(11), batch_size=2)),
            batches(DataLoader(Samples(11), batch_size=2, drop_last=True)),
            batches(DataLoader(Samples(9), batch_size=2, sampler=[8, 6, 4, 2, 0, 1, 3, 5])),
            batches(DataLoader(Samples(9), batch_sampler=[[0, 1, 2], [3], [4, 5], [8, 7]])),
            batches(DataLoader(Samples(4), batch_size=2), use_distributed_sampler=False),
            batches(DataLoader(Samples(8), batch_size=2, sampler=DistributedSampler(range(8), 2, rank(), False))),
            batches(shuffled(12), overfit_batches=2),
        ]

    assert list(zip(*run_ranks(run, 2), strict=True)) == [
        ([[0, 1], [4, 5], [8, 9]], [[2, 3], [6, 7], [10, 0]]),
        ([[0, 1], [4, 5]], [[2, 3], [6, 7]]),
        ([[8, 6], [0, 1]], [[4, 2], [3, 5]]),
        ([[0, 1, 2], [4, 5]], [[3], [8, 7]]),
        ([[0, 1], [2, 3]], [[0, 1], [2, 3]]),
        ([[0, 2], [4, 6]], [[1, 3], [5, 7]]),
        ([[0, 1], [4, 5]], [[2, 3], [6, 7]]),
    ]


def test_each_shuffled_step_has_the_samples_that_it_has_under_ddp():
    def run():
        pl.seed_everything(7)
        return [batches(shuffled(12), max_epochs=2, strategy=strategy) for strategy in ({}, DDPStrategy())]

    (ours0, stock0), (ours1, stock1) = run_ranks(run, 2)
    steps = [sorted(a + b) for a, b in zip(ours0, ours1, strict=True)]
    assert steps == [sorted(a + b) for a, b in zip(stock0, stock1, strict=True)]
    assert steps[:3] != steps[3:]


class Roomy(Buckets):
    def __len__(self):
        return self.count


def test_random_samplers_are_drawn_alike_on_all_ranks_and_anew_in_each_epoch():
    def run():
        own = torch.Generator().manual_seed(2**50 + rank())
        weighted = WeightedRandomSampler(torch.ones(12), 12, replacement=False, generator=own)
        loaders = [DataLoader(Samples(12), 2, sampler=weighted), DataLoader(Samples(12), batch_sampler=Roomy(12))]
        traces = []
        for loader in loaders:
            model = Model(lambda loader=loader: loader)
            fit(model)
            traces.append(model.trace)
        return traces

    for first, second in zip(*run_ranks(run, 2), strict=True):
        epochs = [[n for epoch, batch in first + second if epoch == wanted for n in batch] for wanted in (0, 1)]
        assert set(epochs[0]) == set(epochs[1]) == set(range(12))
        assert epochs[0] != epochs[1]


def test_several_loaders_in_each_mode():
    def run():
        loaders = {"long": DataLoader(Samples(6)), "short": DataLoader(Samples(2))}
        streamed = {"long": DataLoader(Stream(3)), "short": DataLoader(Samples(2))}
        combined = CombinedLoader(loaders, "min_size")
        results = [batches(given) for given in (loaders, combined, CombinedLoader(loaders, "max_size"), streamed)]
        assert combined.flattened == list(loaders.values())
        return results

    assert run_ranks(run, 2)[1] == [
        [[1, 1], [3, 1], [5, 1]],
        [[1, 1]],
        [[1, 1], [3], [5]],
        [[100, 1], [101, 1], [102, 1]],
    ]


class Overstated(Stream):
    def __len__(self):
        return 20


def test_uneven_data_can_stop_at_the_shortest_with_one_line(backend):
    def run():
        results = []
        for dataset in (Stream(13, 10), Samples((13, 10)[rank()]), Overstated(13, 10)):
            model = Model(lambda dataset=dataset: DataLoader(dataset))
            with logged() as lines:
                trainer = fit(
                    model, None, {"uneven_data": "stop"}, use_distributed_sampler=False, accumulate_grad_batches=3
                )
            results.append((len(model.trace), trainer.global_step, with_text(lines, "uneven")))
        return results

    first, second = run_ranks(run, 2, backend=backend)
    assert [result[:2] for result in first] == [result[:2] for result in second] == [(20, 8), (20, 8), (20, 6)]
    assert not any(lines for *_, lines in second)
    (streamed,), (sized,), (overstated,) = (lines for *_, lines in first)
    assert streamed == overstated
    assert "stop after 10 batches, as rank 1 has no more" in streamed and "dropped on rank 0" in streamed
    assert "stop after 10 batches, as rank 1 has no more" in sized and "3 on rank 0" in sized


class Guessing(Buckets):
    """Its length is too low, and grows from epoch to epoch."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 4 + 2 * self.epoch


class Dropping(DataLoader):
    def __iter__(self):
        return itertools.islice(super().__iter__(), 3)


def test_a_wrong_length_costs_no_validation_and_outruns_no_schedule():
    def run():
        results = []
        cases = [
            (DataLoader(Samples(30), batch_sampler=Guessing(30)), {}),
            (Dropping(Samples(10)), {}),
            (DataLoader(Overstated(3)), {"val_check_interval": 10, "accumulate_grad_batches": 2}),
            (DataLoader(Stream(3)), {"limit_train_batches": 5}),
        ]
        for loader, options in cases:
            model = Validated(lambda loader=loader: loader)
            with logged() as lines:
                trainer = fit(model, **options)
            assert trainer.global_step <= model.estimate or model.estimate == -1
            _, each_epoch, plateau = (config.scheduler.last_epoch for config in trainer.lr_scheduler_configs)
            results.append((len(model.trace), model.validations, each_epoch, plateau))
            assert len(with_text(lines, "more batches than its __len__")) == (rank() == 0 and len(results) == 1)
        hooks = ["on_validation_end", "on_train_epoch_end"]
        check_resumes("run", lambda: Validated(lambda: DataLoader(Overstated(3))), hooks, pick=slice(2))
        return results

    # In the third case, a stand-in finishes each epoch's open accumulation window.
    assert run_ranks(run, 2) == [[(batches, 2, 2, 2) for batches in (4, 6, 8, 6)]] * 2


class Twice(DataLoader):
    def __len__(self):
        return 2 * super().__len__()

    def __iter__(self):
        return (batch for batch in super().__iter__() for _ in range(2))


class Endless(Sampler):
    def __iter__(self):
        return itertools.count()


def test_unusual_loaders():
    def run():
        assert batches(Twice(Samples(4))) == [[rank()]] * 2 + [[2 + rank()]] * 2
        assert len({str(batches(Twice(Samples(16), shuffle=shuffle))) for shuffle in (False, True)}) == 2
        endless = DataLoader(Samples(9), sampler=Endless())
        assert batches(endless, max_steps=2, use_distributed_sampler=False) == [[0], [1]]
        with pytest.raises(ConfigError, match="Endless has no length"):
            batches(endless)

    run_ranks(run, 2)


def test_the_trainers_loader_can_be_read_during_training_and_fit_can_be_called_again():
    class Peeking(Model):
        def on_train_batch_end(self, *_):
            loader = self.trainer.train_dataloader
            assert (len(loader), loader.batch_size, len(loader.dataset), len(list(loader))) == (2, 2, 8, 2)

    def run():
        loader, whole = shuffled(8), Model(lambda: shuffled(8))
        fit(whole)
        model = Peeking(lambda: loader)
        trainer = fit(model, max_epochs=1)
        trainer.fit_loop.max_epochs = 2
        trainer.fit(model)
        assert model.trace == whole.trace
        assert len(list(loader)) == 4
        assert batches(trainer.train_dataloader, max_epochs=2) == [numbers for _, numbers in whole.trace]
        loader.dataset.loaded.clear()
        trainer.validate(Validated(), trainer.train_dataloader, verbose=False)
        assert len(loader.dataset.loaded) == 4

    run_ranks(run, 2)


@pytest.mark.skipif(Version(pl.__version__) < Version("2.6"), reason="validation by the clock is new in 2.6")
def test_ranks_validate_after_the_same_batch_whatever_their_clocks_say():
    class Late(Validated):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if rank() == 1 and batch_idx == 1:
                self.trainer._last_val_time -= 7200

    def run():
        model = Late()
        fit(model, max_epochs=1, val_check_interval={"hours": 1})
        return model.validations

    assert run_ranks(run, 2) == [1, 1]

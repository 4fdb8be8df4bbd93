"""Each sample counts once, on real ranks."""

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import BasePredictionWriter
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, SubsetRandomSampler
from torchmetrics.classification import BinaryAccuracy

from lightning_coll.errors import RankMismatchError
from tests.harness import launch, make_trainer, run_ranks
from tests.metrics.scripted import Recorder, Scripted, Stream, floats, line_of, numbers


def score(module, batch, batch_idx):
    """78 of 101 samples are right."""
    right = batch >= 23
    module.accuracy.update(right.float(), torch.ones_like(batch))
    module.log("logged", right.float().mean(), sync_dist=True)
    module.log("object", module.accuracy)
    module.log("count", float(len(batch)), sync_dist=True, reduce_fx="sum")


def statistics(module, batch, batch_idx):
    for op in ("mean", "sum", "min", "max"):
        module.log(op, getattr(torch, op)(batch.float() + 1), sync_dist=True, reduce_fx=op)


def expected_statistics(samples, suffix=""):
    values = torch.tensor(list(samples)) + 1.0
    return {op + suffix: pytest.approx(getattr(torch, op)(values).item()) for op in ("mean", "sum", "min", "max")}


def samples_of(by_rank):
    return sorted(i for batches in by_rank for batch in batches for i in batch)


def accuracy_of_101():
    results = {}
    for stage in ("validate", "test"):
        model = Scripted(score, accuracy=BinaryAccuracy())
        (results[stage],) = getattr(make_trainer(), stage)(model, numbers(101, 5), verbose=False)
    trainer = make_trainer(max_epochs=2, num_sanity_val_steps=2)
    trainer.fit(Scripted(score, accuracy=BinaryAccuracy()), numbers(8, 2), numbers(101, 5))
    results["fit"] = floats(trainer.callback_metrics)
    model = Scripted(score, accuracy=BinaryAccuracy())
    (padded,) = make_trainer({"exact_eval": False}).validate(model, numbers(101, 5), verbose=False)
    return results, padded


@pytest.mark.parametrize(("world", "padded_count"), [(2, 102), pytest.param(4, 104, marks=pytest.mark.slow)])
def test_101_samples_give_the_true_accuracy(backend, world, padded_count):
    truth = pytest.approx({"logged": 78 / 101, "object": 78 / 101, "count": 101})
    for results, padded in run_ranks(accuracy_of_101, world, backend=backend):
        assert results == {"validate": truth, "test": truth, "fit": truth}
        assert padded["count"] == padded_count
        assert padded["logged"] == pytest.approx(78 / padded_count)


class Buckets:
    """A batch sampler that Lightning could not shard."""

    def __iter__(self):
        return iter([[0, 1, 2, 3, 4], [5], [6, 7], [8, 9, 10]])

    def __len__(self):
        return 4


STREAMS = [range(3), range(3, 16), range(0)]


def awkward_loaders(rank):
    """Each with the samples that one process would see."""
    private = torch.Generator().manual_seed(rank)
    return [
        (numbers(2), range(2)),
        (numbers(7, 1), range(7)),
        (numbers(13, 4), range(13)),
        (numbers(1), range(1)),
        (numbers(20, 3, sampler=SubsetRandomSampler(range(4, 15), private)), range(4, 15)),
        (numbers(10, 3, sampler=[9, 9, 2, 5]), [2, 5, 9, 9]),
        (numbers(10, 3, sampler=DistributedSampler(range(10), 3, rank)), range(10)),
        (DataLoader(range(11), batch_sampler=Buckets()), range(11)),
        (DataLoader(torch.arange(8).view(4, 2), batch_size=None), range(8)),
        (DataLoader(Stream(STREAMS[rank]), batch_size=2), range(16)),
        (numbers(14, 2, num_workers=1), range(14)),
        (numbers(2, 1), range(2)),
    ]


def awkward_data():
    trainer, model = make_trainer(), Scripted(statistics)
    loaders = CombinedLoader([loader for loader, _ in awkward_loaders(trainer.global_rank)], "sequential")
    trainer.test(Scripted(), loaders, verbose=False)  # leaves its own copies in the CombinedLoader
    results = trainer.validate(model, loaders, verbose=False)
    predictions = trainer.predict(Scripted(), loaders)
    return results, model.counted, model.seen, [[batch.tolist() for batch in batches] for batches in predictions]


def test_several_loaders_custom_samplers_and_fewer_samples_than_ranks(backend):
    results, counted, seen, predictions = zip(*run_ranks(awkward_data, 3, backend=backend), strict=True)
    for index, (_, samples) in enumerate(awkward_loaders(0)):
        assert samples_of(own.get(index, []) for own in counted) == list(samples), index
        assert samples_of(own[index] for own in predictions) == list(samples), index
        for own in results:
            assert own[index] == expected_statistics(samples, f"/dataloader_idx_{index}")
    for index in (0, 1, 2, 3, 4, 5, 6, 8, 10, 11):
        assert len({tuple(map(len, own[index])) for own in seen}) == 1, index


class Writer(BasePredictionWriter):
    def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
        self.written = [batch.tolist() for batch in predictions], batch_indices[0]


def mean_of_step(module, batch, batch_idx):
    module.log("mean", batch.float().mean(), sync_dist=True, on_step=True, on_epoch=False)


def edges():
    rank, found = make_trainer().global_rank, {}
    ones = Scripted(lambda module, batch, _: module.log("one", 1.0, sync_dist=True))
    found["ones"] = make_trainer().validate(ones, numbers(9, 1), verbose=False)
    found["limit"] = make_trainer(limit_val_batches=2).validate(Scripted(statistics), numbers(7, 2), verbose=False)
    found["lone"] = make_trainer().test(Scripted(statistics), numbers(1), verbose=False)
    found["half"] = make_trainer(limit_val_batches=0.5).validate(Scripted(statistics), numbers(3, 1), verbose=False)
    found["lone prediction"] = [batch.tolist() for batch in make_trainer().predict(Scripted(), numbers(1))]

    writer = Writer("epoch")
    make_trainer(callbacks=[writer]).predict(Scripted(), numbers(9, 4, drop_last=True))
    found["written"] = writer.written

    logger, own = Recorder(), DataLoader(Stream([[1], [2, 6, 10, 20]][rank]), batch_size=2)
    make_trainer(logger=logger).validate(Scripted(mean_of_step), [own, numbers(3, 1)], verbose=False)
    found["steps"] = logger.rows

    model = Scripted(statistics)
    model.allow_zero_length_dataloader_with_multiple_devices = True
    found["own"] = make_trainer(use_distributed_sampler=False).test(model, numbers(5 * rank), verbose=False)

    model = Scripted()
    shuffled = numbers(11, 2, sampler=SubsetRandomSampler(range(11), torch.Generator().manual_seed(rank)))
    make_trainer(max_epochs=2).fit(model, numbers(4, 2), shuffled)
    found["epochs"] = model.counted[0][: 4 - rank], model.counted[0][4 - rank :]
    return found


def test_edges_on_two_ranks(backend):
    first, second = run_ranks(edges, 2, backend=backend)
    for found in (first, second):
        assert found["ones"] == [{"one": 1.0}]
        assert found["limit"] == [expected_statistics(range(7))]
        assert found["lone"] == [expected_statistics([0])]
        assert found["half"] == [expected_statistics([0, 1])]
        rows = [(0, 3.0, 0), (0, 15.0, 1), (1, 0.5, 0), (1, 2.0, 1)]
        assert found["steps"] == [{f"mean/dataloader_idx_{i}": mean, "step": step} for i, mean, step in rows]
        assert found["own"] == [expected_statistics(range(5))]
    assert (first["lone prediction"], second["lone prediction"]) == ([[0]], [])
    assert first["written"] == ([[0, 2, 4, 6], [8]],) * 2
    assert second["written"] == ([[1, 3], [5, 7]],) * 2
    for epoch in zip(first["epochs"], second["epochs"], strict=True):
        assert samples_of(epoch) == list(range(11))
    assert first["epochs"][0] != first["epochs"][1]


class CountsOnEqualShares(Scripted):
    """Every habit of code that was written for ``ddp``."""

    def on_validation_epoch_start(self):
        self.outputs, self.gathered = [], []

    def validation_step(self, batch, batch_idx):
        statistics(self, batch, batch_idx)
        self.outputs.append(batch)
        raw = [torch.empty_like(batch) for _ in range(self.trainer.world_size)]
        dist.all_gather(raw, batch)
        assert torch.equal(self.all_gather(batch), torch.stack(raw))
        self.gathered += torch.cat(raw).tolist()

    def on_validation_epoch_end(self):
        own = torch.cat(self.outputs)
        assert len(own) == len(self.trainer.val_dataloaders.sampler)
        self.log("own mean", own.float().mean(), sync_dist=True)
        self.found = self.all_gather(own).tolist(), sorted(self.gathered)
        self.all_gather(self.outputs)


class Padding(DistributedSampler):
    def __iter__(self):
        return reversed(list(super().__iter__()))


class Subclass(BatchSampler):
    pass


def with_habits(loader, **options):
    model = CountsOnEqualShares()
    (results,) = make_trainer(options).validate(model, loader, verbose=False)
    return results.pop("own mean"), model.found, results


def habits():
    rank = make_trainer().global_rank
    loaders = [numbers(11, 2), numbers(7, 1), numbers(2), numbers(8, 2, sampler=Padding(range(8), 3, rank))]
    for loader in loaders:
        mean, found, results = with_habits(loader)
        ddp_mean, ddp_found, _ = with_habits(loader, exact_eval=False)
        assert (mean, found) == (ddp_mean, ddp_found)
        assert results == expected_statistics(loader.dataset)
    assert with_habits(numbers(30, drop_last=True))[2] == expected_statistics(range(28))
    assert with_habits(DataLoader(range(17), batch_sampler=Subclass(range(17), 4, False)))[2] == expected_statistics(
        range(17)
    )
    assert with_habits(DataLoader(range(rank, 14, 3), batch_size=3))[2] == expected_statistics(range(14))


def test_code_that_counts_on_equal_shares_gets_what_ddp_gives_and_logged_values_are_exact(backend):
    run_ranks(habits, 3, backend=backend)


def gather_in_step(module, batch, batch_idx):
    module.all_gather(batch)


class Lossy(DistributedSampler):
    def __iter__(self):
        return iter([self.rank, self.rank + 2, self.rank])


def split_by_the_user():
    trainer = make_trainer()
    rank = trainer.global_rank
    trainer.validate(Scripted(), [numbers(5, sampler=kind(range(5), 2, rank)) for kind in (Padding, Lossy)])
    own = DataLoader([range(2), range(2, 11)][rank], batch_size=2)
    assert make_trainer().validate(Scripted(statistics), own, verbose=False) == [expected_statistics(range(11))]
    padded = numbers(3, 1, sampler=DistributedSampler(range(3), 2, rank, shuffle=False))
    assert torch.cat(make_trainer().predict(Scripted(gather_in_step), padded)).tolist() == [[0, 2], [1]][rank]
    with pytest.raises(RankMismatchError) as alone:
        make_trainer().validate(Scripted(gather_in_step), DataLoader(Stream(range(2 - rank))))
    return str(alone.value)


def test_data_that_the_user_has_split():
    outcomes = launch(split_by_the_user, 2)
    for outcome in outcomes:
        assert outcome.code == 0, outcome.output
        assert f"rank 0: self.all_gather(int64[1]) at {line_of(gather_in_step, 'all_gather(batch)')}" in outcome.value
        assert "rank 1: no evaluation batch left" in outcome.value
        assert "Padding splits" not in outcome.output
    assert [outcome.output.count("Lossy splits the data") for outcome in outcomes] == [1, 0]
    assert "between 2 and 9 samples" in outcomes[0].output


class Fetching(pl.LightningModule):
    def validation_step(self, dataloader_iter):
        batch, _, _ = next(dataloader_iter)
        self.log("mean", batch.float().mean(), sync_dist=True, batch_size=len(batch))


def fetch_in_step():
    uneven = DataLoader(Stream([[1], [2, 3, 6]][make_trainer().global_rank]))
    return [make_trainer().validate(Fetching(), data, verbose=False) for data in (numbers(9), numbers(3, 1), uneven)]


def test_a_step_that_fetches_its_own_batches():
    assert run_ranks(fetch_in_step, 2) == [[[{"mean": 4}], [{"mean": 1}], [{"mean": 3}]]] * 2

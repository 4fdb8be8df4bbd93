"""Each sample counts once, on real ranks."""

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import BasePredictionWriter
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, SubsetRandomSampler
from torchmetrics.classification import BinaryAccuracy

from lightning_coll.errors import ConfigError, RankMismatchError
from tests.harness import launch, make_trainer, run_ranks
from tests.metrics.scripted import Recorder, Scripted, floats, line_of, numbers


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


@pytest.mark.parametrize(("world", "padded_count"), [(2, 102), (4, 104)])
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


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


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
    return results, model.seen, [[batch.tolist() for batch in batches] for batches in predictions]


def test_several_loaders_custom_samplers_and_fewer_samples_than_ranks(backend):
    results, seen, predictions = zip(*run_ranks(awkward_data, 3, backend=backend), strict=True)
    for index, (_, samples) in enumerate(awkward_loaders(0)):
        assert samples_of(own.get(index, []) for own in seen) == list(samples), index
        assert samples_of(own[index] for own in predictions) == list(samples), index
        for own in results:
            assert own[index] == expected_statistics(samples, f"/dataloader_idx_{index}")
    for index in (2, 4, 5, 6, 7, 10):
        assert len({len(own[index]) for own in seen}) == 1, index


class Writer(BasePredictionWriter):
    def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
        self.written = [batch.tolist() for batch in predictions], batch_indices[0]


def raw_all_reduce(module, batch, batch_idx):
    total = batch.sum()
    dist.all_reduce(total)
    module.log("total", total.float(), reduce_fx="sum", rank_zero_only=True)


def mean_of_step(module, batch, batch_idx):
    module.log("mean", batch.float().mean(), sync_dist=True, on_step=True, on_epoch=False)


def edges():
    rank, found = make_trainer().global_rank, {}
    ones = Scripted(lambda module, batch, _: module.log("one", 1.0, sync_dist=True))
    found["ones"] = make_trainer().validate(ones, numbers(9, 1), verbose=False)
    found["meet"] = make_trainer().validate(Scripted(raw_all_reduce), numbers(9, 4), verbose=False)
    found["lone"] = make_trainer().test(Scripted(statistics), numbers(1), verbose=False)
    found["half"] = make_trainer(limit_val_batches=0.5).validate(Scripted(statistics), numbers(3, 1), verbose=False)
    found["lone prediction"] = [batch.tolist() for batch in make_trainer().predict(Scripted(), numbers(1))]

    writer = Writer("epoch")
    make_trainer(callbacks=[writer]).predict(Scripted(), numbers(9, 4, drop_last=True))
    found["written"] = writer.written

    logger, own = Recorder(), DataLoader(Stream([[1], [2, 6, 10, 20]][rank]), batch_size=2)
    make_trainer(logger=logger).validate(Scripted(mean_of_step), own, verbose=False)
    found["steps"] = logger.column("mean")

    model = Scripted(statistics)
    model.allow_zero_length_dataloader_with_multiple_devices = True
    found["own"] = make_trainer(use_distributed_sampler=False).test(model, numbers(5 * rank), verbose=False)

    model = Scripted()
    shuffled = numbers(11, 2, sampler=SubsetRandomSampler(range(11), torch.Generator().manual_seed(rank)))
    make_trainer(max_epochs=2).fit(model, numbers(4, 2), shuffled)
    found["epochs"] = model.seen[0][:3], model.seen[0][3:]
    return found


def test_edges_on_two_ranks(backend):
    first, second = run_ranks(edges, 2, backend=backend)
    for found in (first, second):
        assert found["ones"] == [{"one": 1.0}]
        assert found["meet"] == [{"total": 36.0}]
        assert found["lone"] == [expected_statistics([0])]
        assert found["half"] == [expected_statistics([0, 1])]
        assert found["steps"] == [3.0, 15.0]
        assert found["own"] == [expected_statistics(range(5))]
    assert (first["lone prediction"], second["lone prediction"]) == ([[0]], [])
    assert first["written"] == ([[0, 2, 4, 6], [8]],) * 2
    assert second["written"] == ([[1, 3], [5, 7]],) * 2
    for epoch in zip(first["epochs"], second["epochs"], strict=True):
        assert samples_of(epoch) == list(range(11))
    assert first["epochs"][0] != first["epochs"][1]


def gather_in_step(module, batch, batch_idx):
    module.all_gather(batch)


class Padding(DistributedSampler):
    def __iter__(self):
        return reversed(list(super().__iter__()))


class Unpadded(DistributedSampler):
    def __iter__(self):
        return iter(range(self.rank, 5, 2))

    def __len__(self):
        return 3 - self.rank


def what_cannot_be_exact():
    trainer = make_trainer()
    rank = trainer.global_rank
    trainer.validate(Scripted(), [numbers(5, sampler=kind(range(5), 2, rank)) for kind in (Padding, Unpadded)])
    with pytest.raises(ConfigError) as sizes:
        make_trainer().validate(Scripted(), numbers(5 + rank))
    with pytest.raises(RankMismatchError) as alone:
        make_trainer().validate(Scripted(gather_in_step), numbers(3, 1))
    return str(sizes.value), str(alone.value)


def test_what_cannot_be_exact_is_said():
    outcomes = launch(what_cannot_be_exact, 2)
    for outcome in outcomes:
        assert outcome.code == 0, outcome.output
        sizes, alone = outcome.value
        assert "rank 0: 5 samples\n  rank 1: 6 samples" in sizes
        assert "use_distributed_sampler=False" in sizes
        assert f"rank 0: self.all_gather(int64[1]) at {line_of(gather_in_step, 'all_gather(batch)')}" in alone
        assert "rank 1: no evaluation batch left" in alone
        assert "exact_eval=False" in alone
        assert "has a Unpadded" not in outcome.output
    assert [outcome.output.count("has a Padding that splits the data itself") for outcome in outcomes] == [1, 0]


class Fetching(pl.LightningModule):
    def validation_step(self, dataloader_iter):
        batch, _, _ = next(dataloader_iter)
        self.log("mean", batch.float().mean(), sync_dist=True, batch_size=len(batch))


def fetch_in_step():
    results = make_trainer().validate(Fetching(), numbers(9), verbose=False)
    with pytest.raises(RankMismatchError, match="it needs equal batch counts"):
        make_trainer().validate(Fetching(), numbers(3, 1))
    return results


def test_a_step_that_fetches_its_own_batches():
    assert run_ranks(fetch_in_step, 2) == [[{"mean": 4.0}]] * 2

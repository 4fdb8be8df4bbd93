"""Repeats, and the batches of one sample that set them apart, cost ordinary code nothing."""

import copy
import pickle

import pytest
import torch
from torch.utils.data import DataLoader
from torchmetrics import CatMetric, MeanSquaredError, MetricCollection, R2Score

from lightning_coll.collectives import all_gather_v
from tests.harness import launch, make_trainer, report
from tests.metrics.scripted import Scripted, Stream, line_of, numbers
from tests.metrics.test_exact_eval import Buckets


def validate(model, loader):
    return make_trainer().validate(model, loader, verbose=False)[0]


def joined(data, sizes=None):
    return sorted(all_gather_v(data, sizes).values.tolist())


class Collects(Scripted):
    def on_validation_epoch_start(self):
        self.scores, self.records, self.in_step = [], {"split": []}, []

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.scores.append(batch)
        self.records["split"].append({"tokens": batch.repeat_interleave(batch % 3).numpy()})
        self.in_step += joined(batch)

    def on_validation_epoch_end(self):
        scores, samples = torch.cat(self.scores), sorted(self.in_step)
        assert joined(scores) == samples
        assert all_gather_v(scores, [1] * len(scores)).sizes == [1] * len(samples)
        tokens = torch.cat([torch.from_numpy(record["tokens"]) for record in self.records.pop("split")])
        assert joined(tokens) == [sample for sample in samples for _ in range(sample % 3)]


class Changes(Collects):
    def on_validation_epoch_end(self):
        assert all_gather_v(torch.cat(self.scores) + 1).values.sum() == 66
        assert len(all_gather_v(torch.ones(50)).values) == 150


def gather_outputs():
    for loader, samples in [
        (numbers(11, 2), range(11)),
        (numbers(2), range(2)),
        (numbers(30, drop_last=True), range(28)),
        (DataLoader(range(11), batch_sampler=Buckets()), range(11)),
        ([numbers(4), numbers(7)], [*range(4), *range(7)]),
    ]:
        model = Collects()
        validate(model, loader)
        assert sorted(model.in_step) == joined(torch.cat(model.scores)) == sorted(samples)
    other = torch.cat(model.scores) + 1
    assert len(joined(other)) == 3 * len(other), "after the run, only what was collected loses rows"
    validate(Changes(), numbers(11, 2))


def test_all_gather_v_leaves_out_repeats_or_warns():
    outcomes = launch(gather_outputs, 3)
    assert not any(outcome.code for outcome in outcomes), report(outcomes)
    output, hook = "".join(outcome.output for outcome in outcomes), Changes.on_validation_epoch_end
    assert f"{line_of(hook, '+ 1')} takes the rows to be in the order" in output
    assert f"{line_of(hook, 'ones(50)')} cannot tell" in output
    assert output.count("all_gather_v at") == 2


def regression():
    return MetricCollection({"r2": R2Score(), "again": R2Score(), "mse": MeanSquaredError()})


class NeedsTwo(Scripted):
    def __init__(self, needs):
        super().__init__(scores=regression(), rows=CatMetric())
        self.needs, self.outputs, self.numbers = needs, [], []

    def validation_step(self, batch, batch_idx):
        column = batch.float()[:, None]
        self.outputs.append(column.squeeze())
        self.log("mean", column.mean(), sync_dist=True)
        self.log("sum", column.sum(), sync_dist=True, reduce_fx="sum" if self.global_rank else sum)
        self.numbers += batch.tolist()
        self.rows.update(batch)
        self.needs(self, column)
        self.scores.update(column[:, 0] / 2, column[:, 0])

    def on_validation_epoch_end(self):
        self.gathered = self.all_gather(torch.cat(self.outputs)).T.flatten()
        assert (
            joined(torch.cat(self.outputs))
            == joined(torch.tensor(self.numbers))
            == sorted(self.rows.compute().tolist())
        )


NEEDS = {
    "cat": lambda module, column: None,
    "pairs": lambda module, column: module.log("pairs", (torch.pdist(column) * 0 + 1).mean(), sync_dist=True),
    "loss": lambda module, column: torch.nn.functional.binary_cross_entropy_with_logits(column.squeeze(), column[:, 0]),
    "norm": lambda module, column: torch.nn.BatchNorm1d(1)(column),
    "metric": lambda module, column: module.spare(column[:, 0], column[:, 0]),
}


class LogsSummary(Scripted):
    total = 0.0

    def validation_step(self, batch, batch_idx):
        self.total += len(batch) * (self.global_rank + 1)
        if 0 in batch:
            self.log("zeros", 1.0, sync_dist=True, reduce_fx="sum")
        if batch_idx == len(self.trainer.val_dataloaders) - 1:
            self.log("summary", self.total, sync_dist=True)


class Fetches(Scripted):
    def on_validation_epoch_start(self):
        self.outputs = []

    def validation_step(self, dataloader_iter):
        batch, _, _ = next(dataloader_iter)
        self.outputs.append(batch)
        self.log("sum", batch.float().sum(), sync_dist=True, reduce_fx="sum")


def small_batches():
    for name, needs in NEEDS.items():
        for count in (11, 13):  # ddp's last batch has two samples, or three
            model, whole = NeedsTwo(needs), regression()
            model.spare = R2Score()
            found = validate(model, numbers(count))
            assert found.pop("pairs", 1) == 1
            assert found == pytest.approx({"mean": (count - 1) / 2, "sum": sum(range(count))}), name
            assert sorted(model.rows.compute().tolist()) == list(range(count)), name
            assert set(model.gathered.tolist()) == set(range(count)), name
            assert count == 11 or model.gathered[:count].tolist() == list(range(count)), name
            whole.update(torch.arange(count) / 2, torch.arange(count).float())
            for scores in (model.scores, copy.deepcopy(model.scores), pickle.loads(pickle.dumps(model.scores))):
                torch.testing.assert_close(scores.compute(), whole.compute(), msg=name)
    assert validate(LogsSummary(), numbers(13)) == {"zeros": 1, "summary": 10.5}

    trainer = make_trainer()
    trainer.validate(Fetches(), [DataLoader(Stream([1, 2])), DataLoader(Stream([3] * (1 + 2 * trainer.global_rank)))])
    assert sum(trainer.callback_metrics.values()) == 18
    validate(model := Fetches(), numbers(13))
    assert joined(torch.cat(model.outputs)) == list(range(13))

    with pytest.raises(ZeroDivisionError):
        validate(Scripted(lambda module, batch, batch_idx: 1 / (batch_idx - 2)), numbers(13))


def test_code_that_needs_two_samples_or_the_last_step_works():
    outcomes = launch(small_batches, 2)
    assert not any(outcome.code for outcome in outcomes), report(outcomes)
    assert "failed on a batch of one sample (ValueError: Target size" in outcomes[0].output
    assert "'pairs') got NaN" in outcomes[0].output

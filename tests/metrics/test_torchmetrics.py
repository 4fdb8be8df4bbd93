"""torchmetrics over unequal shares, against the same metric in one process."""

import copy
import pickle
from importlib.metadata import version

import pytest
import torch
from torch.utils.data import DataLoader
from torchmetrics import CatMetric, MeanMetric, Metric, MetricCollection, PearsonCorrCoef, SumMetric
from torchmetrics.classification import MulticlassAccuracy, MulticlassAUROC, MulticlassF1Score
from torchmetrics.retrieval import RetrievalMAP

from lightning_coll.errors import RankMismatchError
from tests.harness import make_trainer, run_ranks
from tests.metrics.scripted import Scripted, floats, line_of, numbers


class PerSample(Metric):
    """Keeps one tensor for each sample, some of them empty, as detection metrics do."""

    def __init__(self):
        super().__init__()
        self.add_state("boxes", [], dist_reduce_fx=None)
        self.add_state("scores", [], dist_reduce_fx=None)

    def update(self, samples):
        self.boxes.extend(sample.expand(int(sample) % 3, 4) for sample in samples)
        self.scores.extend(samples.float())

    def compute(self):
        return (1000 * len(self.boxes) + sum(boxes.sum() for boxes in self.boxes) + torch.stack(self.scores).mean()) / 9


class Columns(Metric):
    """Its tensors get their shape and dtype in updates, which a rank without samples never has."""

    def __init__(self):
        super().__init__()
        self.add_state("sums", torch.tensor(0), dist_reduce_fx="sum")
        self.add_state("rows", torch.empty(0), dist_reduce_fx="cat")

    def update(self, rows):
        self.sums = self.sums + rows.sum(0)
        self.rows = torch.cat([self.rows, rows])

    def compute(self):
        return self.sums.prod() + self.rows.mean()


def make_metrics():
    grouped = MetricCollection({"accuracy": MulticlassAccuracy(3), "f1": MulticlassF1Score(3)})
    lists = {"auroc": MulticlassAUROC(3), "retrieval": RetrievalMAP(), "per_sample": PerSample(), "cat": CatMetric()}
    return {"grouped": grouped, "pearson": PearsonCorrCoef(), "mean": MeanMetric(), "columns": Columns(), **lists}


def update(metrics, batch):
    scores = torch.stack([(batch * step).sin() for step in (1, 2, 3)], 1).softmax(1)
    for name in ("grouped", "auroc"):
        metrics[name].update(scores, batch % 3)
    metrics["retrieval"].update(scores[:, 0], batch % 2 == 0, batch // 4)
    metrics["pearson"].update(scores[:, 0], batch.float())
    metrics["per_sample"].update(batch)
    metrics["columns"].update(scores)
    metrics["mean"].update(batch.float())
    metrics["cat"].update(batch.float().squeeze())


def computed(metrics):
    values = {name: metric.compute() for name, metric in metrics.items()}
    return floats({**values.pop("grouped"), **values, "cat": values["cat"].square().sum()})


class Logs(Scripted):
    def validation_step(self, batch, batch_idx):
        metrics = dict(self.named_children())
        update(metrics, batch)
        self.log_dict(metrics.pop("grouped"))
        del metrics["cat"]
        for name in sorted(metrics, reverse=self.global_rank == 1):
            self.log(name, metrics[name])


class Computes(Scripted):
    def validation_step(self, batch, batch_idx):
        update(dict(self.named_children()), batch)

    def on_validation_end(self):
        self.found = computed(dict(self.named_children()))


CASES = [(2, 4), (7, 1), (20, 3)]


def unequal_shares():
    found = []
    for count, batch_size in CASES:
        (logged,) = make_trainer().validate(Logs(**make_metrics()), numbers(count, batch_size), verbose=False)
        model = Computes(**make_metrics())
        make_trainer().validate(model, numbers(count, batch_size), verbose=False)
        found.append((logged, model.found))
    return found


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_kind_of_state_matches_one_process(backend):
    by_rank = run_ranks(unequal_shares, 3, backend=backend)
    for position, (count, batch_size) in enumerate(CASES):
        metrics = make_metrics()
        update(metrics, torch.arange(count))
        expected = computed(metrics)
        # torchmetrics cannot merge Pearson states of one sample each, and 1.0 cannot start from one sample.
        has_no_pearson = count < 3 or (batch_size == 1 and version("torchmetrics").startswith("1.0."))
        for found in by_rank:
            logged, by_hand = found[position]
            if has_no_pearson:
                logged["pearson"] = by_hand["pearson"] = expected["pearson"]
            assert by_hand == pytest.approx(expected, rel=1e-5)
            assert {**logged, "cat": expected["cat"]} == pytest.approx(expected, rel=1e-5)


class NeverResets(Scripted):
    def validation_step(self, batch, batch_idx):
        self.total.update(batch + 1.0)

    def on_validation_epoch_end(self):
        self.log("total", self.total.compute(), sync_dist=True)
        self.copied = copy.deepcopy(self.total)


class ComputesAlone(Scripted):
    def on_validation_epoch_end(self):
        if self.global_rank == 0:
            self.total.compute()


def habits():
    model = NeverResets(total=SumMetric())
    alone = [torch.tensor([0])] * (1 - make_trainer().global_rank)
    data = [numbers(1), numbers(1), DataLoader(alone, batch_size=None)]
    totals = [make_trainer().validate(model, own, verbose=False)[0]["total"] for own in data]
    traces = [b"lightning_coll" in pickle.dumps(metric) for metric in (model.total, model.copied)]
    with pytest.raises(RankMismatchError) as caught:
        make_trainer().validate(ComputesAlone(total=SumMetric()), numbers(4))
    return totals, traces, str(caught.value)


def test_a_cached_result_a_copy_and_a_lone_compute():
    for totals, traces, message in run_ranks(habits, 2):
        assert totals == [1, 2, 3]
        assert traces == [False, False]
        assert f"rank 0: SumMetric.compute() at {line_of(ComputesAlone, 'self.total.compute')}" in message

"""What we rely on in torchmetrics. tests/metrics runs the exchange itself on real ranks."""

import lightning.pytorch as pl
import torch
from torchmetrics import CatMetric, MetricCollection, SumMetric
from torchmetrics.retrieval import RetrievalMAP

from lightning_coll.strategy.internals.metric_states import UnevenStates, forget_result, metrics_of


def test_metrics_are_found_in_collections_and_callbacks():
    first, second, callback = SumMetric(), CatMetric(), pl.Callback()
    callback.metric = second
    assert list(map(id, metrics_of([MetricCollection([first]), callback]))) == [id(first), id(second)]


def test_a_forgotten_result_is_computed_again_through_our_exchange():
    gathered = []

    def twice(tensor, group):
        gathered.append(tensor.tolist())
        return [tensor, tensor]

    metric = CatMetric(dist_sync_fn=twice, distributed_available_fn=lambda: True)
    metric.update(torch.tensor(3.0))
    UnevenStates().allow(metric)
    assert metric.compute().tolist() == metric.compute().tolist() == [3, 3]
    assert gathered == [[3]]  # as one dimension, like the states of ranks with more updates
    forget_result(metric)
    metric.compute()
    assert gathered == [[3], [3]]


def test_lists_without_a_reduction_come_back_interleaved():
    metric = RetrievalMAP()
    for query in (0, 1):
        metric.update(torch.ones(1), torch.tensor([True]), torch.tensor([query]))
    metric.sync(lambda tensor, group: [tensor, tensor + 10], distributed_available=lambda: True)
    assert torch.cat(metric.indexes).tolist() == [0, 10, 1, 11]

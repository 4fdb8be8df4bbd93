"""What we rely on in torchmetrics. tests/metrics runs the exchange itself on real ranks."""

import torch
from torchmetrics import CatMetric, MetricCollection, SumMetric
from torchmetrics.classification import BinaryAccuracy, BinaryF1Score
from torchmetrics.retrieval import RetrievalMAP

from lightning_coll.engines.metrics.metric_states import allow_uneven_states, forget_result, updates_undone
from lightning_coll.process.placement import joined
from tests.harness import run_ranks


def test_updates_are_undone_in_shared_states_and_lists_but_a_reset_stays():
    ones, shared = torch.ones(2), MetricCollection([BinaryAccuracy(), BinaryF1Score()])
    rows, cleared = CatMetric(), SumMetric()
    shared.update(ones, ones)
    for metric in (rows, cleared):
        metric.update(ones)
    with updates_undone(torch.nn.Module()):
        shared.update(ones * 0, ones)
        assert rows(ones * 5).tolist() == [5, 5]
        cleared.reset()
        cleared.update(ones)
        cleared.reset()
    assert [float(value) for value in shared.compute().values()] == [1, 1]
    assert (rows.compute().tolist(), cleared.compute()) == ([1, 1], 0)


def test_a_result_that_held_the_repeat_is_not_kept():
    own = SumMetric(sync_on_compute=False)
    own.update(1.0)
    with updates_undone(own):
        own.update(5.0)
        own.compute()
    assert own.compute() == 1


def test_a_forgotten_result_is_computed_again_through_our_exchange():
    gathered = []

    def twice(tensor, group):
        gathered.append(tensor.tolist())
        return [tensor, tensor]

    metric = CatMetric(dist_sync_fn=twice, distributed_available_fn=lambda: True)
    metric.update(torch.tensor(3.0))
    allow_uneven_states()
    assert metric.compute().tolist() == metric.compute().tolist() == [3, 3]
    assert gathered == [[3]]  # as one dimension, like the states of ranks with more updates
    forget_result(metric)
    metric.compute()
    assert gathered == [[3], [3]]


def compute_in_a_foreign_world():
    allow_uneven_states()
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    total = SumMetric()
    total.update(2.0)
    return float(total.compute()), joined.barrier is None


def test_ranks_that_another_strategy_has_connected_get_no_groups_of_ours():
    assert run_ranks(compute_in_a_foreign_world, 1) == [(2, True)]


def test_lists_without_a_reduction_come_back_interleaved():
    metric = RetrievalMAP()
    for query in (0, 1):
        metric.update(torch.ones(1), torch.tensor([True]), torch.tensor([query]))
    metric.sync(lambda tensor, group: [tensor, tensor + 10], distributed_available=lambda: True)
    assert torch.cat(metric.indexes).tolist() == [0, 10, 1, 11]

"""Code that reads weights by their address, which no guard can see, never finds them moved or still on their way."""

import torch
from torch.nn import Parameter

from lightning_coll.engines.parallel import shardable
from tests.harness import run_ranks
from tests.parallel.models import Net, assert_close, fit, plain_loop, weights

OVERLAP = {"grad_sync": "reduce_scatter", "overlap_param_gather": True}


class Capturing(Net):
    """Captures at the start of one batch, and notes what a replay would find at the start of each later one."""

    def __init__(self, capture, at):
        super().__init__()
        self.capture, self.at, self.found = capture, at, []

    def on_train_batch_start(self, _, index):
        param = self.middle._parameters["weight"]
        arrived = type(param) is Parameter
        if index == self.at:
            self.captured, self.address = self.capture(param), param.data_ptr()
        elif index > self.at:
            self.found.append((arrived, param.data_ptr() == self.address))
        else:
            assert index == 0 or not arrived
            assert type(self.middle.weight) is Parameter  # as a C++ extension would be handed it


def graph(_):
    return object.__new__(torch.cuda.CUDAGraph) if torch.version.cuda is None else torch.cuda.CUDAGraph()


def test_graphs_and_kept_views_find_the_weights_in_place():
    def train():
        shardable.is_initialized = lambda: True
        results = []
        for capture, at in [(graph, 0), (graph, 2), (torch.Tensor.detach, 2)]:
            module = Capturing(capture, at)
            fit(module, OVERLAP, batches=4)
            assert module.found == [(True, True)] * (3 - at), (capture, at, module.found)
            del module.captured
            results.append(weights(module))
        return results

    module = Net()
    plain_loop(module, 2, batches=4)
    for results in run_ranks(train, 2):
        assert_close(results, [weights(module)] * 3)

"""Under whole-model ``torch.compile``, buckets still leave during backward, and the gradients stay right."""

from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from lightning_coll.comm.backend import Communicator
from lightning_coll.engines.parallel.graph_splits import GraphSplits
from lightning_coll.engines.parallel.options import ParallelOptions
from tests.fabric.kit import make_fabric
from tests.harness import make_trainer, run_ranks
from tests.parallel.models import assert_close, batch, fit, momentum, plain_loop, weights

SHARDED = {"grad_sync": "reduce_scatter"}


class Compiler:
    """What ``aot_eager`` does. It also notes the bytes that had been sent as each part's backward began."""

    def __init__(self):
        torch._dynamo.reset()
        self.parts, self.sent = 0, []

    def __deepcopy__(self, _):
        return self  # Fabric copies the arguments of torch.compile

    def __call__(self, graph, inputs):
        self.parts += 1
        return aot_autograd(fw_compiler=lambda graph, _: self._boxed(graph), bw_compiler=self._backward)(graph, inputs)

    def _boxed(self, function):
        def run(arguments):
            return function(*arguments)

        run._boxed_call = True
        return run

    def _backward(self, graph, _):
        return self._boxed(lambda *arguments: self.sent.append(Communicator.total_bytes_sent) or graph(*arguments))

    def overlapped(self):
        """Whether a bucket left between the last layer's backward and the first one's, in the latest pass."""
        return self.sent[-1] > self.sent[-self.parts]


class Layers(nn.Module):
    """Each large weight is just over 1 MiB, and one is used at both ends."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(10, 368), nn.Linear(368, 10)
        self.tied, self.middle = nn.Linear(368, 368), nn.ModuleList(nn.Linear(368, 368) for _ in range(2))
        self.double()

    def forward(self, x):
        x = self.first(x)
        for layer in (self.tied, self.middle[0], self.tied, self.middle[1]):
            x = layer(x).tanh()
        return self.last(x)


class Model(pl.LightningModule):
    make_optimizer = staticmethod(momentum)

    def __init__(self):
        super().__init__()
        self.net = Layers()

    def loss(self, batch):
        return (self.net(batch[0]) - batch[1]).square().mean()

    def training_step(self, batch):
        return self.loss(batch)

    def configure_optimizers(self):
        return momentum(self.parameters())


def compiled(whole, backend):
    module = Model()
    if whole:
        return torch.compile(module, backend=backend), module.net
    layers, module.net = module.net, torch.compile(module.net, backend=backend)
    return module, layers


def train(strategy, whole=False):
    compiler = Compiler()
    module, layers = compiled(whole, compiler)
    fit(module, strategy, batches=3)
    assert DistributedDataParallel._active_ddp_module is None
    return weights(layers), compiler.parts, compiler.overlapped()


def train_in_fabric(options, compile_first):
    compiler, fabric, layers = Compiler(), make_fabric(options), Layers()
    model = torch.compile(layers, backend=compiler) if compile_first else layers
    model, optimizer = fabric.setup(model, momentum(model.parameters()))
    model = model if compile_first else torch.compile(model, backend=compiler)
    for step in range(3):
        x, y, _ = batch(2 * step + fabric.global_rank)
        optimizer.zero_grad()
        fabric.backward((model(x) - y).square().mean())
        optimizer.step()
    fabric.strategy._finish_weights()
    assert DistributedDataParallel._active_ddp_module is None
    return weights(layers), compiler.parts, compiler.overlapped()


def check(results, tolerance=1e-9):
    expected = Model()
    plain_loop(expected, 2, batches=3)
    for number, (found, parts, overlapped) in enumerate(results):
        assert parts > 1 and overlapped, number
        assert_close(found, weights(expected.net), tolerance, number)


def test_by_default_a_bucket_leaves_before_the_first_layers_backward():
    check(run_ranks(lambda: train({"bucket_mb": None}, whole=True), 2))


@pytest.mark.slow
def test_so_it_does_in_other_modes_and_in_fabric():
    def run():
        modes = [{}, SHARDED, SHARDED | {"shard_gradients": False, "overlap_param_gather": True}]
        return [*map(train, modes), train_in_fabric({}, True), train_in_fabric(SHARDED, False)]

    check(run_ranks(run, 2)[1])


@pytest.mark.slow
def test_the_graph_is_split_as_by_torchs_wrapper_unless_that_is_off_or_useless():
    def run():
        parts = [train({"grad_sync": mode, "bucket_mb": 2})[1] for mode in ("torch_ddp", "all_reduce", "local_sgd")]
        with torch._dynamo.config.patch(optimize_ddp=False):
            return [*parts, train({})[1]]

    torchs, ours, apart, off = run_ranks(run, 2)[0]
    assert ours == torchs > 1 and apart == off == 1


@pytest.mark.slow
def test_an_invariant_graph_stays_whole_and_its_bits_are_the_same_for_any_ranks_and_buckets():
    def run(options):
        compiler = Compiler()
        trainer = make_trainer(
            {"deterministic": "invariant", "micro_batches_per_step": 2, "seed": 0} | options, max_epochs=1
        )
        trainer.fit(compiled(False, compiler)[0], DataLoader([[rows[0] for rows in batch(i)] for i in range(8)], 2))
        return trainer.strategy.state_digest(), compiler.parts

    alone, together = run_ranks(run, 1, {})[0], run_ranks(run, 2, SHARDED | {"bucket_mb": 1})[0]
    assert alone == together and alone[1] == 1


@pytest.mark.slow
def test_a_graph_that_dynamo_cannot_split_is_compiled_whole():
    def forward(layers, x):
        shape = x.shape  # dynamic from the second batch on, and then it cannot cross a split
        return layers(x.flatten(0, 1)).view(shape).square().mean()

    def run():
        layers, compiler, parts = Layers(), Compiler(), []
        eager = partial(forward, layers)
        fast = torch.compile(eager, backend=compiler)
        for length in (2, 3, 4):
            x, compiler.sent = torch.randn(2, length, 10, dtype=torch.float64), []
            with GraphSplits(ParallelOptions(bucket_mb=1)):
                losses = fast(x), eager(x)
            assert_close(*(torch.autograd.grad(loss, list(layers.parameters())) for loss in losses))
            parts.append(len(compiler.sent))
        return parts

    static, *dynamic = run_ranks(run, 1)[0]
    assert static > 1 and dynamic == [1, 1]

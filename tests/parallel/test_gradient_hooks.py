"""What the hook on each parameter does inside backward: on which stream, and with large gradients."""

import gc
from contextlib import contextmanager

import pytest
import torch
from torch.autograd.graph import get_gradient_edge

from lightning_coll.engines.parallel import buckets, reducer
from tests.harness import run_ranks
from tests.parallel import core
from tests.parallel.models import MODES, Net, assert_close, batch, fit, momentum, plain_loop, weights
from tests.parallel.test_drop_in import Checkpointed


class Watching(Net):
    """Notes whether anything keeps a weight's accumulator node alive."""

    def is_pinned(self):
        get_gradient_edge(self.last.weight).node.metadata["seen"] = True
        return "seen" in get_gradient_edge(self.last.weight).node.metadata

    def on_train_start(self):
        self.pinned = [self.is_pinned()]

    def training_step(self, batch, _):
        self.pinned.append(self.is_pinned())
        return self.loss(batch)


def test_no_accumulator_is_kept_while_a_cuda_graph_may_still_be_captured():
    def train():
        modules = [Watching() for _ in MODES]
        for module, mode in zip(modules, MODES, strict=True):
            fit(module, {"grad_sync": mode}, batches=1)
        return [module.pinned for module in modules]

    assert run_ranks(train, 2) == [[[False, True]] * len(MODES)] * 2


class Stream:
    """Stands in for CUDA's. It knows the gradients that were made on it, or on a stream that it has waited for."""

    current = device_index = None
    device = torch.device("cpu")

    def __init__(self):
        self.cuda_stream, self.ready = id(self), set()

    def wait_stream(self, other):
        self.ready |= other.ready

    @contextmanager
    def entered(self):
        outer, Stream.current = Stream.current, self
        yield
        Stream.current = outer


def test_a_bucket_is_packed_on_the_training_stream_after_gradients_from_other_streams():
    def train():
        training, side, module, packed = Stream(), Stream(), Net(), []
        torch.cuda.stream, torch.cuda.current_stream = Stream.entered, lambda _: Stream.current
        reducer._raw_stream = lambda _: Stream.current.cuda_stream
        recorded = {}
        torch.Tensor.record_stream = lambda tensor, stream: recorded.update({tensor: stream})
        on_gradient, pack = reducer.Reducer._on_gradient, buckets.Bucket.pack

        def on_own_stream(self, *args):
            param, self._stream = args[-1], training
            if param in training.ready:  # the hook has called itself
                return on_gradient(self, *args)
            with (side if param.dim() == 1 else training).entered():
                Stream.current.ready.add(param)
                on_gradient(self, *args)

        def checked_pack(bucket, *args):
            made = {param for param in bucket.params if param.grad is not None}
            are_kept = all(recorded.get(param.grad) is training for param in made & side.ready)
            packed.append(Stream.current is training and made <= training.ready and are_kept)
            return pack(bucket, *args)

        reducer.Reducer._on_gradient, buckets.Bucket.pack, Stream.current = on_own_stream, checked_pack, training
        core.train(module, {"grad_sync": "reduce_scatter"}, batches=1)
        return packed

    for packed in core.on_ranks(train, 2):
        assert len(packed) > 2
        assert all(packed)


def train_with_large_tensors(make):
    """Returns the weights, and whether the last layer's gradient was still on its parameter late in each pass."""
    buckets._SMALL_TENSOR, buckets._LARGE_TENSOR = 1, 100
    module, held = make(), []
    module.first.weight.register_hook(lambda _: held.append(module.last.weight.grad is not None))
    core.train(module, {"bucket_mb": 25}, batches=4, accumulate=2)
    return weights(module), held


@pytest.mark.parametrize("make", [lambda: Net(momentum), lambda: Checkpointed(reentrant=True)])
def test_a_large_gradient_is_packed_as_it_comes(make):
    module = make()
    plain_loop(module, 3, batches=4, accumulate=2)
    for result, held in core.on_ranks(train_with_large_tensors, 3, make):
        assert_close(result, weights(module))
        assert held == [True, False] * 2


def test_what_a_failed_pass_has_packed_is_forgotten():
    def fail(_):
        raise ZeroDivisionError

    def train():
        buckets._SMALL_TENSOR, buckets._LARGE_TENSOR = 1, 100
        module = Net(momentum)
        with core.build(module, {"bucket_mb": 25}) as parallel:
            with module.first.weight.register_hook(fail), pytest.raises(ZeroDivisionError):
                parallel.backward(module.loss(batch(1)))
            core.take_steps(parallel, 2)
        return weights(module)

    module = Net(momentum)
    plain_loop(module, 2, batches=2)
    assert_close(core.on_ranks(train, 2), [weights(module)] * 2)


def test_setting_up_many_tensors_seldom_runs_the_garbage_collector():
    def count(mode):
        module = torch.nn.Module()
        module.all = torch.nn.ParameterList(torch.ones(2) for _ in range(5000))
        module.loss, module.make_optimizer = lambda _: torch.stack(tuple(module.all)).sum(), torch.optim.SGD
        parallel, runs = core.build(module, {"grad_sync": mode, "bucket_mb": 25}), []
        gc.callbacks.append(lambda phase, _: runs.append(phase))
        with parallel:
            core.take_steps(parallel, 1)
            return runs.count("start"), gc.isenabled()

    for results in core.on_ranks(lambda: list(map(count, MODES)), 2):
        assert all(runs < 60 and is_enabled for runs, is_enabled in results)


class Shortened(Net):
    """In the second step, rank 1 of 2 leaves out the layer whose gradients come first."""

    def __init__(self):
        super().__init__(momentum)
        del self.rare, self.unused

    def loss(self, batch):
        hidden = self.twin(self.middle(self.first(batch[0])).tanh())
        return (hidden if batch[2][0] == 3 else self.last(hidden)).square().mean()


def train_in_a_free_loop(options):
    module = Shortened()
    parallel = core.build(module, options)
    parallel.loop.is_manual, parallel.loop.shards_when_manual = lambda: True, True
    with parallel:
        core.take_steps(parallel, 3)
    return weights(module)


@pytest.mark.parametrize(
    ("options", "tolerance"), [({"grad_sync": "reduce_scatter"}, 1e-9), ({"compression": "fp16"}, 1e-4)]
)
def test_a_rank_that_waits_for_a_bucket_inside_backward_is_not_left_alone(options, tolerance):
    module = Shortened()
    plain_loop(module, 2, batches=3)
    assert_close(core.on_ranks(train_in_a_free_loop, 2, options), [weights(module)] * 2, tolerance)

"""What `quick` checks, in order, on each of two ranks. On CPUs the same code runs, less the calls that need CUDA."""

from functools import partial

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.distributed.nn.functional import all_reduce
from torch.utils.data import DataLoader

from lightning_coll import collectives
from lightning_coll.callbacks import NonFiniteGuard, RankZeroCheckpoint
from tests.checkpoints import toy
from tests.harness import current_backend, make_trainer
from tests.parallel.models import Net, assert_close, batch, fit, momentum, plain_loop, weights

WORLD = 2
SHARDED = {"grad_sync": "reduce_scatter"}
INVARIANT = {"deterministic": "invariant", "micro_batches_per_step": 2 * WORLD}
MODES = {
    "all_reduce": {},
    "reduce_scatter": SHARDED,
    "overlap_param_gather": SHARDED | {"overlap_param_gather": True},
}
ALL_EXACT = MODES | {"ZeRO-1": SHARDED | {"shard_gradients": False}, "torch_ddp": {"grad_sync": "torch_ddp"}}
LOSSY = {
    "bf16": {"compression": "bf16"},
    "fp16, sharded": SHARDED | {"compression": "fp16"},
    "powersgd": {"compression": "powersgd"},
    "local_sgd": {"grad_sync": "local_sgd", "sync_every": 2},
}


def on_gpu():
    return current_backend() == "nccl"


def device_type():
    return "cuda" if on_gpu() else "cpu"


def assert_same_on_all_ranks(value):
    first, *others = collectives.all_gather_object(value)
    for other in others:
        assert_close(other, first, 0)


def matches_a_plain_loop(make_module, options, accumulate=1, clip_norm=None, **trainer_options):
    module, expected = make_module(), make_module()
    fit(module, options, accumulate_grad_batches=accumulate, gradient_clip_val=clip_norm, **trainer_options)
    assert_same_on_all_ranks(weights(module))
    plain_loop(expected, WORLD, accumulate=accumulate, clip_norm=clip_norm)
    assert_close(weights(module), weights(expected))


def in_each_mode(make_module, **trainer_options):
    for options in MODES.values():
        matches_a_plain_loop(make_module, options, **trainer_options)


def stays_near_a_plain_loop(options, **trainer_options):
    """For what rounds or drops part of the gradient: the weights end nearer to the exact ones than they began."""
    module, expected = Net(momentum).float(), Net(momentum).float()
    start = nn.utils.parameters_to_vector(expected.parameters()).detach()
    fit(module, options, **trainer_options)
    assert_same_on_all_ranks(weights(module))
    plain_loop(expected, WORLD)
    got, exact = (nn.utils.parameters_to_vector(each.cpu().parameters()) for each in (module, expected))
    assert (got - exact).norm() < (start - exact).norm() / 2


def with_a_scaler():
    for options in MODES.values():
        scaler = torch.amp.GradScaler(device_type(), init_scale=256)
        stays_near_a_plain_loop(options, plugins=[MixedPrecision("16-mixed", device_type(), scaler)])


def fit_dealt(module, options, **trainer_options):
    """With the batches that `plain_loop` takes, dealt out by the strategy."""
    trainer = make_trainer({"bucket_mb": 0.004} | options, max_epochs=1, **trainer_options)
    trainer.fit(module, DataLoader([batch(index) for index in range(24 * WORLD)], batch_size=None))
    return trainer


def invariant_modes_agree():
    modules, expected = [Net(), Net()], Net()
    for module, options in zip(modules, ({}, SHARDED), strict=True):
        fit_dealt(module, options | INVARIANT, max_steps=3, gradient_clip_val=0.5)
    plain_loop(expected, WORLD, accumulate=2, clip_norm=0.5)
    assert_close(weights(modules[0]), weights(modules[1]), 0)
    assert_close(weights(modules[0]), weights(expected))


def resumes_exactly(name):
    def train(folder, steps):
        saver = RankZeroCheckpoint(f"{name}/{folder}", every_n_train_steps=4)
        options = MODES[name] | {"deterministic": True}
        return toy.weights(toy.fit(saver, strategy=options, max_steps=steps, ckpt_path="last"))

    train("stopped", 9)
    toy.assert_same(train("stopped", 15), train("unbroken", 15))


class Averager(pl.LightningModule):
    def validation_step(self, numbers):
        self.log("mean", numbers.float().mean(), sync_dist=True)


def evaluates_exactly():
    (result,) = make_trainer().validate(Averager(), DataLoader(range(21), batch_size=4), verbose=False)
    assert abs(result["mean"] - 10) < 1e-5


class NeverWaits(Net):
    def loss(self, batch):
        loss = self.last(self.first(batch[0])).square().mean()
        self.log("loss", loss, sync_dist=True)
        return loss

    def transfer_batch_to_device(self, batch, device, _):
        return [(tensor.pin_memory() if on_gpu() else tensor).to(device, non_blocking=True) for tensor in batch]


def forbid_host_waits(forbidden):
    if on_gpu():
        torch.cuda.set_sync_debug_mode("error" if forbidden else "default")


class ForbidWaits(pl.Callback):
    def on_train_batch_end(self, trainer, *_):
        forbid_host_waits(4 <= trainer.global_step < 8)

    def on_exception(self, *_):
        forbid_host_waits(False)


def never_waits(options):
    trainer = fit_dealt(NeverWaits(), options, max_steps=10, callbacks=[NonFiniteGuard(), ForbidWaits()])
    assert trainer.global_step == 10


class Recurrent(Net):
    """cuDNN keeps these weights in a flat buffer of its own."""

    def __init__(self):
        super().__init__(momentum)
        self.rnn = nn.GRU(10, 10).double()

    def loss(self, batch):
        return super().loss((self.rnn(batch[0][None])[0][0], *batch[1:]))


class Graphed(Net):
    """A replay reads the last layer's weights where they lay at the capture, which happens in ``hook``."""

    def __init__(self, hook):
        super().__init__(momentum)
        self.hook = hook

    def capture(self, hook):
        if hook == self.hook and on_gpu():
            device = self.trainer.strategy.root_device
            sample = torch.zeros(len(batch(0)[0]), 37, dtype=torch.float64, device=device, requires_grad=True)
            torch.cuda.make_graphed_callables(self.last.to(device), (sample,))

    def setup(self, stage):
        self.capture("setup")

    def on_train_start(self):
        self.capture("on_train_start")


class SyncNormOnCpu(nn.SyncBatchNorm):
    """torch's needs a GPU. This one too has an all-reduce in each direction."""

    def forward(self, x):
        mean, square = all_reduce(torch.stack([x.mean(0), x.square().mean(0)])) / dist.get_world_size()
        return (x - mean) / (square - mean.square() + self.eps).sqrt() * self.weight + self.bias


class Normed(Net):
    """Some ranks' batches skip a layer whose gradient comes before the norm's."""

    def __init__(self, norm):
        super().__init__(momentum)
        self.first = nn.Sequential(self.first, norm(37, track_running_stats=False).double())
        del self.unused  # its bucket would hold back all later ones

    def loss(self, batch):
        return super().loss((*batch[:2], batch[2] + 1))  # rank 0 uses it first, so its bucket is an early one


def sync_batch_norm_matches_the_global_batch():
    expected = Normed(nn.BatchNorm1d)
    optimizer = expected.configure_optimizers()
    for step in range(6):
        optimizer.zero_grad()
        parts = [batch(step * WORLD + rank) for rank in range(WORLD)]
        expected.loss([torch.cat(column) for column in zip(*parts, strict=True)]).backward()
        optimizer.step()
    for options in MODES.values():
        module = Normed(nn.SyncBatchNorm if on_gpu() else SyncNormOnCpu)
        fit(module, options)
        assert_close(weights(module), weights(expected))


class ScaledOnTheHost(Net):
    """Its optimizer also trains a tensor that is no parameter, and so stays on the CPU."""

    def __init__(self):
        super().__init__(lambda params: momentum([*params, self.scale]))
        self.scale = torch.ones((), dtype=torch.float64, requires_grad=True)

    def loss(self, batch):
        return super().loss(batch) * self.scale


class PlannedError(Exception):
    pass


def crash(*_):
    raise PlannedError


class Crashing(Net):
    """Rank 1 fails before backward, and rank 0 once it has sent buckets that will never be answered."""

    def __init__(self):
        super().__init__()
        del self.unused, self.rare

    def loss(self, batch):
        hidden = self.first(batch[0])
        if self.global_step == 2:
            crash() if self.global_rank == 1 else hidden.register_hook(crash)
        return self.last(self.middle(hidden)).square().mean()


def leaves_fit_after_a_failure():
    try:
        fit(Crashing(), {"hang_timeout_s": 30})
    except PlannedError:
        return
    raise AssertionError("fit hid the error")


def each(label, check, variants):
    return {f"{label}: {name}": partial(check, options) for name, options in variants.items()}


CHECKS = {
    **each("same maths", partial(matches_a_plain_loop, Net, accumulate=2, clip_norm=0.5), ALL_EXACT),
    "same maths: invariant": invariant_modes_agree,
    **each("near the exact result", stays_near_a_plain_loop, LOSSY),
    "GradScaler": with_a_scaler,
    **{f"exact resume: {name}": partial(resumes_exactly, name) for name in MODES},
    "exact evaluation": evaluates_exactly,
    **each("no host wait", never_waits, MODES | {"fp16": LOSSY["fp16, sharded"], "invariant": INVARIANT}),
    "cuDNN RNN": partial(in_each_mode, Recurrent),
    "CUDA graph from setup": partial(in_each_mode, partial(Graphed, "setup")),
    "SyncBatchNorm with a layer that some ranks skip": sync_batch_norm_matches_the_global_batch,
    "CUDA graph from on_train_start": partial(in_each_mode, partial(Graphed, "on_train_start")),
    "a trained tensor on the host": partial(in_each_mode, ScaledOnTheHost),
    "teardown with unanswered collectives": leaves_fit_after_a_failure,  # last: it may cost the process group
}

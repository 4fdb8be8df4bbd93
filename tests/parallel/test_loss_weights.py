"""``loss_weight_key``, against a plain loop that takes the mean over all of a step's tokens."""

import math
from functools import partial
from unittest import mock

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.compare.contenders import Contender
from benchmarks.cost import rank as cost
from benchmarks.cost.trace import Kernel
from lightning_coll import ranks
from lightning_coll.callbacks import NonFiniteGuard
from lightning_coll.engines.parallel import weighted_mean
from lightning_coll.errors import ConfigError
from tests.harness import current_backend, make_trainer, run_ranks
from tests.parallel.models import Net, adamw, assert_close, momentum, weights

KEY = {"loss_weight_key": "tokens", "bucket_mb": 0.004}
SHARDED = {"grad_sync": "reduce_scatter"}
# In steps of 6: one that opens with an empty round, one with no tokens, one that ends with none, and a short one.
COUNTS = [7, 1, 3, 0, 2, 5, 0, 0, 0, 6, 1, 0, 0, 0, 0, 0, 0, 0, 1, 7, 2, 0, 0, 0, 4, 0, 7]


def batch(index, count):
    x, y = torch.randn(2, 7, 10, generator=torch.Generator().manual_seed(index), dtype=torch.float64)
    return x, y, torch.arange(7) < count


class Tokens(Net):
    """With no tokens, its loss and all its gradients are NaN."""

    as_weight = staticmethod(lambda count: count)

    def __init__(self, optimizer=momentum):
        super().__init__(optimizer)
        self.seen = []

    def token_losses(self, batch):
        x, y, mask = batch
        hidden = self.twin(self.middle(self.first(x.to(self.dtype)).tanh()).tanh())
        return (self.last(hidden) - y.to(self.dtype)).square().mean(1) * mask

    def training_step(self, batch, _):
        count = batch[2].sum()
        self.own_loss = self.token_losses(batch).sum() / count
        return {"loss": self.own_loss, "tokens": self.as_weight(count)}

    def on_train_batch_end(self, output, *_):
        if output and not self.trainer.strategy.options.micro_batches_per_step:
            expected = self.own_loss / self.trainer.accumulate_grad_batches  # as Lightning returns it
            torch.testing.assert_close(output["loss"], expected, equal_nan=True)


class Reader(Tokens):
    def on_after_backward(self):
        self.last_seen = self.first.weight.grad.cpu().clone()

    def on_before_optimizer_step(self, _):
        assert torch.equal(self.first.weight.grad.cpu(), self.last_seen)
        self.seen.append(self.last_seen)


def fit(module, strategy, counts=COUNTS, per_step=6, ckpt_path=None, **options):
    rank, world = ranks.get_global_rank(), ranks.get_world_size()
    data = [batch(*entry) for entry in enumerate(counts)]
    if "micro_batches_per_step" not in strategy:
        data = data[rank::world]
        options |= {"use_distributed_sampler": False, "accumulate_grad_batches": per_step // world}
    trainer = make_trainer(KEY | strategy, max_epochs=1, **options)
    trainer.fit(module, DataLoader(data, batch_size=None), ckpt_path=ckpt_path)
    return weights(module)


def plain_loop(module, counts=COUNTS, per_step=6, clip=None, chosen=lambda _: True):
    optimizer = module.configure_optimizers()
    for first in range(0, len(counts), per_step):
        data = [batch(i, counts[i]) for i in range(first, min(first + per_step, len(counts))) if chosen(i)]

        def closure(data=data):
            optimizer.zero_grad()
            loss = torch.cat([module.token_losses(each)[each[2]] for each in data]).mean()
            loss.backward()
            module.seen.append(module.first.weight.grad.clone())
            if clip:
                nn.utils.clip_grad_norm_(module.parameters(), clip)
            return loss

        if any(mask.any() for *_, mask in data):
            optimizer.step(closure)
    return weights(module)


def check_exact_modes():
    oracle = Tokens(adamw)
    expected = plain_loop(oracle, clip=0.5)
    for strategy in {}, SHARDED, SHARDED | {"shard_gradients": False}, {"grad_sync": "torch_ddp"}:
        assert_close(fit(Tokens(adamw), strategy, gradient_clip_val=0.5), expected, case=strategy)
    reader = Reader(adamw)
    assert_close(fit(reader, SHARDED, gradient_clip_val=0.5, callbacks=[NonFiniteGuard()]), expected)
    assert_close(reader.seen, oracle.seen, case="what hooks see")
    module = Tokens()
    module.as_weight = lambda count: 0.37 * int(count)
    assert_close(fit(module, {}, per_step=3), plain_loop(Tokens(), per_step=3), case="numbers, and no accumulation")


def test_the_gradient_is_that_of_the_mean_over_all_tokens(backend):
    run_ranks(check_exact_modes, 3, backend=backend)


class Gathers(Tokens):
    def training_step(self, batch, _):
        own = self.first(batch[0])
        return {"loss": self.against(own, self.all_gather(own, sync_grads=True), batch[2]), "tokens": batch[2].sum()}

    def against(self, own, everyone, mask):
        return ((own @ everyone.flatten(0, 1).T).logsumexp(1) * mask).sum() / mask.sum()

    def on_train_batch_end(self, *_):
        pass


class WeighsItself(Tokens):
    def training_step(self, batch, _):
        return self.token_losses(batch).sum() * 6 / sum(COUNTS[6 * self.global_step :][:6])

    def on_train_batch_end(self, *_):
        pass


def lbfgs(params):
    return torch.optim.LBFGS(params, max_iter=3, line_search_fn="strong_wolfe")


def check_other_modes():
    counts = COUNTS[:24]
    expected = plain_loop(Tokens(), counts)
    for compression, tolerance in ("fp16", 1e-4), ("bf16", 1e-3):
        assert_close(fit(Tokens(), SHARDED | {"compression": compression}, counts), expected, tolerance, compression)
    powersgd = {"compression": "powersgd", "powersgd_rank": 1}  # what it carries from step to step must be right too
    by_hand = fit(WeighsItself(), powersgd | {"loss_weight_key": None}, COUNTS[:12])
    assert_close(fit(Tokens(), powersgd, COUNTS[:12]), by_hand, case="powersgd")
    alone = [plain_loop(Tokens(), counts, chosen=lambda i, rank=rank: i % 2 == rank) for rank in (0, 1)]
    mean = {name: (alone[0][name] + alone[1][name]) / 2 for name in expected}
    assert_close(fit(Tokens(), {"grad_sync": "local_sgd"}, counts), mean, case="local_sgd")
    assert_close(fit(Tokens(lbfgs), {}, counts[:8], 2), plain_loop(Tokens(lbfgs), counts[:8], 2), 1e-7, "LBFGS")

    counts, module = [1, 0, 7, 3], Gathers()
    for first in 0, 2:
        data = [batch(i, counts[i]) for i in (first, first + 1)]
        everyone = torch.stack([module.first(x) for x, *_ in data])
        pairs = [(own, mask) for own, (*_, mask) in zip(everyone, data, strict=True) if mask.any()]
        (sum(module.against(own, everyone, mask) * mask.sum() for own, mask in pairs) / sum(counts)).backward()
    module.configure_optimizers().step()
    for strategy in {}, {"grad_sync": "torch_ddp"}:
        assert_close(fit(Gathers(), strategy, counts, 4), weights(module), case=f"a collective in backward, {strategy}")
    with pytest.raises(ConfigError, match="a collective in the backward pass"):
        fit(Gathers(), {"deterministic": "invariant", "micro_batches_per_step": 4}, counts)


@pytest.mark.slow
def test_lossy_modes_line_searches_and_collectives():
    run_ranks(check_other_modes, 2)


def check_low_precision():
    counts, device = COUNTS[:24], "cuda" if current_backend() == "nccl" else "cpu"
    expected = {name: value.float() for name, value in plain_loop(Tokens(), counts).items()}
    for strategy in {}, SHARDED, {"deterministic": "invariant", "micro_batches_per_step": 6}:
        module, scaler = Tokens().float(), torch.amp.GradScaler(device, init_scale=2**13)
        module.as_weight = lambda count: count * 10**7
        assert_close(
            fit(module, strategy, counts, plugins=[MixedPrecision("16-mixed", device, scaler)]), expected, 1e-4
        )
        assert scaler.get_scale() == 2**13
    module = Tokens()
    module.as_weight = lambda count: count * 10**7
    actual = fit(module, SHARDED, counts, precision="bf16-true")
    assert_close({name: value.float() for name, value in actual.items()}, expected, 4e-3)
    for strategy in {}, SHARDED:
        module = Tokens().float()
        module.as_weight = lambda count: count * 257
        fit(module, strategy | {"master_weights": True}, counts, precision="bf16-true")
        module.trainer.save_checkpoint("masters.ckpt")
        masters = torch.load("masters.ckpt", "cpu")["state_dict"]
        for name in "first.weight", "middle.weight", "last.bias":
            assert_close(masters[name], expected[name], 1e-4, name)


@pytest.mark.slow
def test_large_counts_do_not_overflow():
    run_ranks(check_low_precision, 2)


def train_invariant(strategy):
    module = Tokens(adamw).float()
    module.as_weight = lambda count: count * 0.1
    strategy |= {"deterministic": "invariant", "micro_batches_per_step": 6}
    return fit(module, strategy, COUNTS[:24], gradient_clip_val=0.5)


@pytest.mark.slow
def test_equal_bits_on_every_world_size():
    (one,) = run_ranks(train_invariant, 1, {})
    expected = plain_loop(Tokens(adamw).float(), COUNTS[:24], clip=0.5)
    assert_close(one, expected, 1e-4)
    for world, strategy in (2, SHARDED), (4, SHARDED), (5, {}):
        assert_close(run_ranks(train_invariant, world, strategy)[0], one, 0, world)


def check_resume():
    for strategy in {}, SHARDED:
        saver = ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1, enable_version_counter=False)
        unbroken = fit(Tokens(adamw), strategy, callbacks=[saver])
        assert_close(fit(Tokens(adamw), strategy, ckpt_path="step=3.ckpt"), unbroken, 0)


@pytest.mark.slow
def test_a_resume_after_an_empty_step_is_exact():
    run_ranks(check_resume, 3)


class Sparse(Tokens):
    def __init__(self):
        super().__init__(partial(torch.optim.SGD, lr=0.1))
        self.table = nn.Embedding(7, 10, sparse=True, dtype=torch.float64)

    def token_losses(self, batch):
        x, y, mask = batch
        return super().token_losses((x + self.table(torch.arange(7, device=x.device)), y, mask))


class Skips(Tokens):
    def training_step(self, batch, index):
        return super().training_step(batch, index) if batch[2].any() else None


def check_odd_batches():
    assert_close(fit(Sparse(), {"grad_sync": "torch_ddp"}), plain_loop(Sparse()), case="sparse")
    assert_close(fit(Skips(), SHARDED), plain_loop(Tokens()), case="None")
    pair, lone = (plain_loop(Tokens(), chosen=lambda i, of=of: i % 3 in of) for of in ((0, 2), (1,)))
    sites = {"grad_sync": "local_sgd", "groups": {"pair": [0, 2]}, "sites": ["pair"]}
    assert_close(fit(Tokens(), sites), {name: (2 * pair[name] + lone[name]) / 3 for name in pair}, case="sites")
    assert_close(fit(Tokens(), {"micro_batches_per_step": 4}, COUNTS[:24]), plain_loop(Tokens(), COUNTS[:24], 4))


@pytest.mark.slow
def test_sparse_gradients_skipped_batches_sites_and_idle_ranks():
    run_ranks(check_odd_batches, 3)


@pytest.mark.slow
def test_a_count_on_the_device_is_never_read_there(monkeypatch):
    step = cost._Module.training_step
    with_count = lambda self, batch: {"loss": step(self, batch), "tokens": (self.tokens >= 0).sum()}  # noqa: E731
    monkeypatch.setattr(cost._Module, "training_step", with_count)
    run = cost.run_rank(Contender("coll", SHARDED | {"loss_weight_key": "tokens"}), 64, cost.SMALL, until="step")
    assert run.counts("step").host_waits == 0
    assert any("adam" in kernel.name for kernel in run.during("step", Kernel))


class LateEvent:
    """Of a GPU that is ``lag`` batches behind the host."""

    def __init__(self, events, lag):
        self.events, self.due, self.was_awaited = events, len(events) + 1 + lag, False
        events.append(self)

    def query(self):
        return self.was_awaited or len(self.events) >= self.due

    def synchronize(self):
        self.was_awaited = True


def check_late_device():
    def waits(optimizer, counts, per_step):
        events = []
        with mock.patch.object(weighted_mean, "_start_reading", lambda weight: (weight, LateEvent(events, 1))):
            actual = fit(Tokens(optimizer), SHARDED, counts, per_step, callbacks=[NonFiniteGuard()])
        assert_close(actual, plain_loop(Tokens(optimizer), counts, per_step))
        return sum(event.was_awaited for event in events[:-1])  # the end of training waits for the last

    assert waits(adamw, [1, 0, 0, 3] * 3, 4) == 0
    assert waits(partial(torch.optim.AdamW, lr=0.01, fused=True), COUNTS[4:22], 2) == 0
    assert waits(adamw, COUNTS[:24], 6) == 1  # whether the step without tokens has some after all


def test_the_host_does_not_wait_for_a_count_unless_it_decides_the_update():
    run_ranks(check_late_device, 2)


def check_errors():
    class Faulty(Tokens):
        def training_step(self, batch, index):
            output = super().training_step(batch, index)
            return self.fault(output["loss"]) if (self.global_rank, index) == (1, 0) else output

    faults = {
        "no 'tokens'": lambda loss: loss,
        "-1 as 'tokens'": lambda loss: {"loss": loss, "tokens": torch.tensor(-1)},
        "nan as 'tokens'": lambda loss: {"loss": loss, "tokens": math.nan},
        r"a tensor of shape \(2,\) as 'tokens'": lambda loss: {"loss": loss, "tokens": torch.ones(2)},
    }
    for message, fault in faults.items():
        module = Faulty()
        module.fault = fault
        with pytest.raises(ConfigError, match=f"On rank 1, training_step returned {message} in batch 0 of epoch 0"):
            fit(module, {}, COUNTS[:6])
        assert_close(weights(module), weights(Faulty()), 0)
    module = Tokens()
    module.automatic_optimization = False
    with pytest.raises(ConfigError, match="manual optimization"):
        fit(module, {}, COUNTS[:6], 2)


def test_a_faulty_weight_is_an_error_on_every_rank_before_the_update():
    run_ranks(check_errors, 2)

"""``master_weights=True``, against a plain loop that keeps a float32 twin of a bf16 module."""

import copy
import os
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.tuner import Tuner
from torch import nn

from lightning_coll import CollStrategy, ranks
from lightning_coll.engines.parallel import buckets, master_update
from lightning_coll.errors import ConfigError
from tests.harness import make_trainer, run_ranks
from tests.parallel.models import Net, adamw, assert_close, batch, fit, momentum, own_batches, weights

SHARDED = {"grad_sync": "reduce_scatter"}
MODES = {
    "all_reduce": {},
    "reduce_scatter": SHARDED,
    "overlap": SHARDED | {"overlap_param_gather": True},
    "local gradients": SHARDED | {"shard_gradients": False},
}
ROUNDING = 3e-7  # of float32. One step of bf16 near these weights is 1e-3.


def net(optimizer=momentum, seed=0):
    return Net(optimizer, seed).float()


class Twins:
    """The usual recipe, in one process."""

    def __init__(self, module):
        self.module, self.masters = module, copy.deepcopy(module)
        module.to(torch.bfloat16)
        self.masters.frozen.bfloat16().float()
        self.pairs = list(zip(module.parameters(), self.masters.parameters(), strict=True))
        self.optimizer = module.make_optimizer(self.masters.parameters())

    def backward(self, indices, world, accumulate=1):
        self.optimizer.zero_grad()
        for index in indices:
            for param, _ in self.pairs:
                param.grad, param.grad_dtype = None, torch.float32
            (self.module.loss(batch(index)) / accumulate).backward()
            for param, master in self.pairs:
                if param.grad is not None:
                    master.grad = param.grad / world + (0 if master.grad is None else master.grad)

    def train(self, world, batches=6, first=0, accumulate=1, clip=None):
        for start in range(first, batches, accumulate):
            self.backward(range(start * world, (start + accumulate) * world), world, accumulate)
            if clip:
                nn.utils.clip_grad_norm_(self.masters.parameters(), clip)
            self.optimizer.step()
            self.round()
        return self

    @torch.no_grad()
    def round(self):
        for param, master in self.pairs:
            param.copy_(master)


def train(module, mode, *args, **options):
    return fit(module, mode | {"master_weights": True}, *args, precision="bf16-true", **options)


def saved(trainer, path):
    trainer.save_checkpoint(path)
    return torch.load(path, "cpu", weights_only=True)


def assert_follows(trainer, twins, path, case=""):
    state = saved(trainer, path)["state_dict"]
    assert_close(state, weights(twins.masters), ROUNDING, case)
    assert_close(weights(trainer.lightning_module), {name: t.bfloat16() for name, t in state.items()}, 0, case)


class At(pl.Callback):
    """Runs ``action(trainer, module)`` before the batch of this index."""

    def __init__(self, index, action):
        self.index, self.action = index, action

    def on_train_batch_start(self, trainer, module, _, index):
        if index == self.index:
            self.action(trainer, module)


def test_every_mode_trains_as_the_twins_do(backend, tmp_path):
    def check():
        for name, mode in MODES.items():
            trainer = train(net(), mode, accumulate_grad_batches=2, gradient_clip_val=0.3)
            twins = Twins(net()).train(3, accumulate=2, clip=0.3)
            assert_follows(trainer, twins, tmp_path / "a.ckpt", name)
            state = saved(trainer, tmp_path / "a.ckpt")["optimizer_states"][0]["state"]
            assert_close(state, twins.optimizer.state_dict()["state"], ROUNDING, name)

    run_ranks(check, 3, backend=backend)


class Shares(Net):
    """Uses one more weight twice, which no list of parameters shows."""

    def __init__(self):
        super().__init__(momentum)
        self.float()

    def loss(self, batch):
        return super().loss(batch) + self.first(batch[1].to(self.dtype)).square().mean()


def test_large_gradients_skip_the_cast_only_where_nobody_can_tell(tmp_path, monkeypatch):
    monkeypatch.setattr(master_update, "_LARGE", 300)
    monkeypatch.setattr(buckets, "_SMALL_TENSOR", 1)

    def check():
        twins, packed, seen, pack = Twins(Shares()).train(3, 3, accumulate=3), set(), set(), buckets.Bucket.pack

        def note_and_pack(bucket, *args):
            packed.update(param.grad.dtype for param in bucket.params if param.grad is not None)
            return pack(bucket, *args)

        buckets.Bucket.pack = note_and_pack
        for name in ("reduce_scatter", "local gradients"):
            plain, hooked, kept = Shares(), Shares(), Shares()
            hooked.last.weight.register_hook(lambda gradient: seen.add(gradient.dtype))
            kept.last.weight.register_post_accumulate_grad_hook(lambda param: seen.add(param.grad.dtype))
            for module in (plain, hooked, kept):
                trainer = train(module, MODES[name], 3, accumulate_grad_batches=3)
                assert_follows(trainer, twins, tmp_path / "a.ckpt", name)
        assert (packed, seen) == ({torch.bfloat16, torch.float32}, {torch.float32})

    run_ranks(check, 3)


class Assigns(Net):
    def on_before_optimizer_step(self, _):
        self.unused.weight.grad = torch.ones_like(self.unused.weight)
        self.last.weight.grad = self.last.weight.detach().sign()


@pytest.mark.parametrize("kind", [momentum, torch.optim.Adafactor])
def test_a_bf16_gradient_may_be_assigned(kind, tmp_path):
    def check():
        twins = Twins(net(kind))
        for step in range(2):
            twins.backward(range(2 * step, 2 * step + 2), 2)
            twins.masters.unused.weight.grad = torch.ones(9, 9)
            twins.masters.last.weight.grad = twins.masters.last.weight.detach().sign()
            twins.optimizer.step()
            twins.round()
        for name in ("all_reduce", "overlap"):
            for reads in (True, False):
                module = Assigns(kind).float()
                module.reads_gradients = reads
                assert_follows(train(module, MODES[name], 2), twins, tmp_path / "a.ckpt", name)
        assert nn.Parameter.grad is torch.Tensor.grad

    run_ranks(check, 2)


class Own(torch.optim.Adam):
    """Not known to be elementwise."""


class Lookahead(torch.optim.Optimizer):
    def __init__(self, params):
        self.inner = momentum(params)
        self.param_groups, self.state, self.defaults = self.inner.param_groups, self.inner.state, self.inner.defaults

    def step(self, closure=None):
        return self.inner.step(closure)

    def zero_grad(self, set_to_none=True):
        self.inner.zero_grad(set_to_none)

    def state_dict(self):
        return self.inner.state_dict()


@pytest.mark.slow
def test_optimizers_of_every_kind_update_the_masters(tmp_path):
    kinds = {
        "tiny steps": partial(torch.optim.SGD, lr=1e-4),
        "fused": partial(torch.optim.AdamW, fused=True),
        "state from the constructor": torch.optim.Adagrad,
        "replicated": Own,
        "wrapper": Lookahead,
        "whole tensors": torch.optim.Adafactor,
    }

    def check():
        for name, kind in kinds.items():
            twins = Twins(net(kind)).train(2, 3)
            for mode in ({}, SHARDED):
                assert_follows(train(net(kind), mode, 3), twins, tmp_path / "a.ckpt", f"{name} {mode}")

    run_ranks(check, 2)


def test_an_optimizer_that_evaluates_again_sees_its_own_updates(tmp_path):
    kind = partial(torch.optim.LBFGS, lr=0.1, max_iter=3)

    def check():
        twins = Twins(net(kind))

        def closure():
            twins.round()
            twins.backward([0], 1)
            return twins.module.loss(batch(0))

        twins.optimizer.step(closure)
        twins.round()
        assert_follows(train(net(kind), {}, 1), twins, tmp_path / "a.ckpt")

    run_ranks(check, 1)


def test_a_rank_holds_only_its_shard_in_float32():
    def held(trainer, module):
        core, storages = trainer.strategy.parallel.core, {}
        with trainer.strategy.parallel.own_shares():
            state = [t for entry in trainer.optimizers[0].state.values() for t in entry.values() if t.dim()]
        for tensor in (*core.masters.held.values(), *state):
            assert tensor.dtype == torch.float32
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        assert {param.dtype for param in module.parameters()} == {torch.bfloat16}
        count = sum(param.numel() for param in module.parameters() if param.requires_grad)
        module.share = sum(storages.values()) / (12 * count)

    def check():
        module = net(adamw)
        train(module, SHARDED | {"bucket_mb": 1}, 3, callbacks=[At(2, held)])
        return module.share

    assert all(0.3 < share < 0.4 for share in run_ranks(check, 3))


def swap_by_data(_, module):
    kept = [param.data.clone() for param in module.parameters()]
    for values in ([t * 0.99 for t in kept], kept):
        for param, value in zip(module.parameters(), values, strict=True):
            param.data = value.clone()


def swap_by_loading(trainer, module):
    kept = weights(module)
    module.load_state_dict(weights(net(seed=1)))
    trainer.strategy.state_digest()  # which reads the masters, as a save does
    module.load_state_dict(kept)


def load_and_copy_back(_, module):
    kept = [param.data.clone() for param in module.parameters()]
    module.load_state_dict({name: t.float() * 1.003 for name, t in weights(module).items()})
    for param, value in zip(module.parameters(), kept, strict=True):
        param.data.copy_(value)


def prune(_, module):
    module.middle.weight.data[::3] = 0


def load_float32(_, module):
    module.load_state_dict(weights(net(seed=1)))


def load_bf16(_, module):
    module.load_state_dict(weights(net(seed=1).bfloat16()))


def load_own_state(trainer, _):
    trainer.optimizers[0].load_state_dict(trainer.optimizers[0].state_dict())


def thaw(_, module):
    module.frozen.requires_grad_(True)


def test_masters_follow_edits_and_outlast_swaps(tmp_path):
    def expected(edit):
        twins = Twins(net()).train(2, 2)
        if edit in (prune, load_float32, load_bf16, thaw):
            old = [master.detach().clone() for _, master in twins.pairs]
            edit(None, twins.masters)
            edit(None, twins.module)
            for (param, master), before in zip(twins.pairs, old, strict=True) if edit is load_bf16 else ():
                master.data = torch.where(before.bfloat16() == param, before, master)  # equal by chance
        return twins.train(2, 4, first=2)

    def check():
        swaps = swap_by_data, swap_by_loading, load_and_copy_back, load_own_state
        for edit in (*swaps, prune, load_float32, load_bf16, thaw):
            twins = expected(edit)
            for mode in ("all_reduce", "overlap"):
                trainer = train(net(), MODES[mode], 4, callbacks=[At(2, edit)])
                assert_follows(trainer, twins, tmp_path / "a.ckpt", f"{edit.__name__} {mode}")

    run_ranks(check, 2)


def test_a_new_layer_gets_masters(tmp_path):
    def replace(trainer, module):
        module.last = net(seed=1).last.to(module.device, torch.bfloat16)
        trainer.optimizers[0].add_param_group({"params": module.last.parameters()})

    def check():
        twins = Twins(net()).train(2, 2)
        twins.module.last, twins.masters.last = net(seed=1).last.bfloat16(), net(seed=1).last.bfloat16().float()
        twins.optimizer.add_param_group({"params": twins.masters.last.parameters()})
        twins.pairs = list(zip(twins.module.parameters(), twins.masters.parameters(), strict=True))
        twins.train(2, 4, first=2)
        for mode in ({}, SHARDED):
            assert_follows(train(net(), mode, 4, callbacks=[At(2, replace)]), twins, tmp_path / "a.ckpt")

    run_ranks(check, 2)


def test_a_second_fit_goes_on_from_the_masters_and_leaves_a_plain_module(tmp_path):
    def check():
        module, twins, seen = net(seed=ranks.get_global_rank()), Twins(net()), []
        module.last.bias.register_hook(seen.append)
        for mode in (SHARDED, SHARDED | {"bucket_mb": 1}, {}, SHARDED):
            twins.optimizer.state.clear()
            assert_follows(train(module, mode, 2), twins.train(2, 2), tmp_path / "a.ckpt", mode)
        module.zero_grad()
        module.cpu().double().loss(batch(0)).backward()
        assert module.last.bias.grad.dtype == seen[-1].dtype == torch.float64

    run_ranks(check, 2)


def test_a_load_between_fits_leaves_no_earlier_bits_and_counts_on_the_first_rank_only(tmp_path):
    def check():
        module, twins = net(), Twins(net()).train(2, 2)
        train(module, SHARDED, 2)
        if ranks.get_global_rank() == 1:
            module.load_state_dict(weights(net(seed=1)))
        for loads in (False, True):
            if loads:
                module.load_state_dict(weights(module))
            twins = Twins(copy.deepcopy(twins.module).float()).train(2, 2)
            assert_follows(train(module, SHARDED, 2), twins, tmp_path / "a.ckpt")

    run_ranks(check, 2)


class TakesItsOwnState(Net):
    def on_save_checkpoint(self, checkpoint):
        if self.global_rank == 0:
            checkpoint["state_dict"] = self.state_dict()


def test_a_state_dict_that_a_hook_has_taken_gets_the_masters_too(tmp_path):
    def check():
        twins = Twins(net()).train(2, 2)
        for mode in ({}, SHARDED):
            assert_follows(train(TakesItsOwnState(momentum).float(), mode, 2), twins, tmp_path / "a.ckpt")

    run_ranks(check, 2)


@pytest.mark.slow
def test_a_resume_is_exact_and_stock_lightning_opens_the_file(backend, tmp_path):
    path = tmp_path / "a.ckpt"

    def check():
        for mode in ({}, MODES["overlap"]):
            run = partial(train, mode=mode | {"seed": 0}, batches=4)
            expected = run(net(adamw)).strategy.state_digest()
            run(net(adamw), max_steps=2).save_checkpoint(path)
            used = net(adamw, 2)
            run(used, batches=1)
            for module in (net(adamw, 1), net(adamw, 1).bfloat16(), used):
                assert run(module, ckpt_path=path).strategy.state_digest() == expected

    def stock():
        module = net(adamw, 1)
        trainer = make_trainer("auto", max_steps=2)
        trainer.fit(module, own_batches(4), ckpt_path=path)
        return weights(module), {t.dtype for entry in trainer.optimizers[0].state.values() for t in entry.values()}

    run_ranks(check, 2, backend=backend)
    ((state, dtypes),) = run_ranks(stock, 1)
    assert_close(state, weights(Twins(net(adamw)).train(2, 2).masters), ROUNDING)
    assert dtypes == {torch.float32}


@pytest.mark.slow
def test_invariant_bits_hold_across_world_sizes_modes_and_a_resume(tmp_path):
    def run(mode, **options):
        strategy = mode | {"deterministic": "invariant", "micro_batches_per_step": 6, "seed": 0, "bucket_mb": 0.004}
        options |= {"precision": "bf16-true", "gradient_clip_val": 0.3, "max_epochs": 1}
        path = options.pop("ckpt_path", None)
        trainer = make_trainer(strategy | {"master_weights": True}, **options)
        data = torch.utils.data.DataLoader([batch(i) for i in range(18)], batch_size=None)
        trainer.fit(net(adamw), data, ckpt_path=path)
        return trainer

    def first():
        run(SHARDED, max_steps=1).save_checkpoint(tmp_path / "a.ckpt")
        return run({}).strategy.state_digest()

    def second():
        return {run(mode, ckpt_path=tmp_path / "a.ckpt").strategy.state_digest() for mode in ({}, SHARDED)}

    (expected,) = run_ranks(lambda: run({}).strategy.state_digest(), 1)
    assert run_ranks(first, 2) == [expected] * 2
    assert run_ranks(second, 3) == [{expected}] * 3


class Manual(Net):
    """Steps two optimizers behind Lightning's back."""

    def __init__(self):
        super().__init__(momentum)
        self.automatic_optimization = False

    def configure_optimizers(self):
        params = list(self.parameters())
        return momentum(params[:3]), momentum(params[3:])

    def training_step(self, batch, _):
        self.zero_grad()
        self.manual_backward(self.loss(batch))
        for optimizer in self.optimizers(use_pl_optimizer=False):
            optimizer.step()


class Looks(pl.Callback):
    def on_train_start(self, trainer, module):
        trainer.optimizers[0].register_step_pre_hook(lambda *_: self.look(module))
        trainer.optimizers[0].register_step_post_hook(lambda *_: self.look(module))

    def look(self, module):
        weight = module.last.weight
        assert (weight.shape, weight.dtype) == ((10, 37), torch.bfloat16)
        assert module.global_step == 0 or weight.grad.dtype == torch.float32


@pytest.mark.slow
def test_user_code_sees_bf16_weights_and_float32_gradients(tmp_path):
    def after_the_tuner(mode):
        module, options = net(), {"max_epochs": 1, "use_distributed_sampler": False, "default_root_dir": tmp_path}
        module.lr = 0.05
        trainer = make_trainer(mode | {"master_weights": True}, precision="bf16-true", **options)
        Tuner(trainer).lr_find(module, own_batches(3), num_training=3, update_attr=False)
        trainer.fit(module, own_batches(3))
        return trainer

    def check():
        twins = Twins(net()).train(2, 3)
        for mode in ({}, MODES["overlap"]):
            compiled = net()
            compiled.last.compile(backend="aot_eager")
            assert_follows(train(compiled, mode, 3), twins, tmp_path / "a.ckpt", "compiled")
            assert_close(compiled.last.weight.grad + 0, twins.masters.last.weight.grad.bfloat16(), 0)
            assert_follows(train(net(), mode, 3, callbacks=[Looks()]), twins, tmp_path / "a.ckpt", "step hooks")
            assert_follows(train(Manual().float(), mode, 3), twins, tmp_path / "a.ckpt", "manual")
            assert_follows(after_the_tuner(mode), twins, tmp_path / "a.ckpt", "tuner")

    run_ranks(check, 2)


def test_a_run_may_resume_with_or_without_masters(tmp_path):
    def check():
        path, plain = tmp_path / "a.ckpt", partial(fit, strategy=SHARDED, precision="bf16-true")
        plain(net(adamw), max_steps=1).save_checkpoint(path)
        for run, steps, dtype in ((partial(train, mode=SHARDED), 2, torch.float32), (plain, 3, torch.bfloat16)):
            checkpoint = saved(run(net(adamw), ckpt_path=path, max_steps=steps), path)
            entry = checkpoint["optimizer_states"][0]["state"][0]
            assert entry["step"] == steps
            assert entry["exp_avg"].dtype == checkpoint["state_dict"]["last.bias"].dtype == dtype

    run_ranks(check, 2)


@pytest.mark.slow
def test_forked_ranks_save_masters_and_their_parent_saves_the_weights(tmp_path):
    def check():
        for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK", "MASTER_PORT"):
            del os.environ[name]
        callback = pl.callbacks.ModelCheckpoint(tmp_path)
        trainer = train(net(), SHARDED | {"start_method": "fork"}, 2, devices=2, callbacks=[callback])
        return torch.load(callback.best_model_path)["state_dict"], saved(trainer, tmp_path / "a.ckpt")["state_dict"]

    ((from_ranks, from_parent),) = run_ranks(check, 1)
    assert_close(from_ranks, weights(Twins(net()).train(1, 2).masters), ROUNDING)  # both ranks have the same batches
    assert_close(from_parent, {name: tensor.bfloat16().float() for name, tensor in from_ranks.items()}, 0)


def test_a_step_that_raises_leaves_the_bf16_weights():
    class Raises(torch.optim.SGD):
        def step(self, closure=None):
            closure()
            raise KeyError

    def check():
        for mode in ({}, SHARDED):
            module = net(Raises)
            with pytest.raises(KeyError):
                train(module, mode | {"elementwise_optimizers": [Raises]})
            assert_close(weights(module), weights(net().bfloat16()), 0)
            module.zero_grad()
            module.float().loss(batch(0)).backward()
            assert module.last.bias.grad.dtype == torch.float32

    run_ranks(check, 1)


def test_two_parameters_over_one_memory_are_refused():
    def check():
        module = net().to(torch.bfloat16)
        module.twin.bias = nn.Parameter(module.middle.bias.data)
        with pytest.raises(ConfigError, match=r"cannot update master weights.*same memory"):
            train(module, {})

    run_ranks(check, 1)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-true"])
def test_other_precisions_are_refused(precision):
    with pytest.raises(ConfigError, match="needs precision='bf16-true'"):
        pl.Trainer(strategy=CollStrategy(master_weights=True), accelerator="cpu", devices=2, precision=precision)

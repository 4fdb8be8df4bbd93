import copy
import functools
import gc

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from lightning_coll import ConfigError
from lightning_coll.callbacks import NonFiniteGuard, ShardedEMA
from lightning_coll.comm.backend import Communicator
from tests.harness import make_trainer, run_ranks
from tests.process.models import MODES
from tests.versions import needs_averaging

SHARDED = MODES["reduce_scatter"]
WEIGHTS = "state_dict", "current_model_state", "averaging_state"


class Net(pl.LightningModule):
    """Has buffers, tied, frozen and transposed parameters, and one that is smaller than a shard's alignment."""

    def __init__(self, width=40, nan_at=None):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.frozen, self.last = (nn.Linear(width, width) for _ in range(3))
        self.norm = nn.BatchNorm1d(width)
        self.last.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.turned = nn.Parameter(torch.randn(7, width).t())
        self.scale = nn.Parameter(torch.tensor(1.0))
        self.register_buffer("mask", torch.tensor([0.0, -torch.inf]).expand(3, 2).clone())
        self.data, self.nan_at, self.validated = torch.randn(48, width), nan_at, []

    def training_step(self, batch, batch_idx):
        loss = (self.last(self.frozen(self.norm(self.first(batch)))) @ self.turned * self.scale).square().mean()
        return loss * torch.nan if self.global_step == self.nan_at else loss

    def validation_step(self, batch, batch_idx):
        self.validated.append(copy.deepcopy(self.state_dict()))

    def configure_optimizers(self):
        return torch.optim.AdamW([param for param in self.parameters() if param.requires_grad], lr=0.02)

    def train_dataloader(self):
        return DataLoader(self.data, batch_size=2)

    def val_dataloader(self):
        return DataLoader(self.data[:6], batch_size=6)


class WholeTensors(Net):
    def configure_optimizers(self):
        return torch.optim.Adafactor([param for param in self.parameters() if param.requires_grad])


class Restless(Net):
    """Changes a weight's memory format after the average has begun, and replaces a buffer in validation."""

    def on_fit_start(self):
        self.turned.data = self.turned.data.contiguous()

    def on_validation_batch_end(self, *_):
        self.norm.running_mean = self.norm.running_mean + 1


class At(pl.Callback):
    """Runs ``action(trainer, module)`` after the first batch that leaves ``global_step`` at ``step``."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step == self.step:
            self.step = None
            self.action(trainer, module)


def save_at(step, path):
    return At(step, lambda trainer, _: trainer.save_checkpoint(path))


def stock(**options):
    return pl.callbacks.EMAWeightAveraging(**options)


def fit(callbacks, mode, module=None, resume=None, **options):
    module = module or Net()
    is_invariant = "micro_batches_per_step" in mode
    batches = {"val_check_interval": 12} if is_invariant else {"val_check_interval": 4, "accumulate_grad_batches": 2}
    options = {"max_epochs": 2, **batches, **options}
    make_trainer(mode, callbacks=callbacks, **options).fit(module, ckpt_path=resume)
    return module


def read(path, keys=WEIGHTS):
    checkpoint = torch.load(path, weights_only=True)
    return {key: checkpoint[key] for key in keys}


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def story(make, mode, more=list, module=Net, **options):
    """All that a user sees of an average."""
    module = fit([make(), *more(), save_at(3, "mid.ckpt")], mode, module(), num_sanity_val_steps=1, **options)
    module.trainer.save_checkpoint("end.ckpt")
    files = [read(name, (*WEIGHTS, "callbacks")) for name in ("mid.ckpt", "end.ckpt")]
    module.trainer.strategy.barrier()
    for file in files:
        file["callbacks"] = file["callbacks"]["EMAWeightAveraging"]
    assert not torch.equal(*(files[0][key]["first.weight"] for key in WEIGHTS[:2]))
    return module.validated, files, module.state_dict()


def compare(mode, arguments=None, **options):
    arguments = {"decay": 0.8, **(arguments or {})}
    assert_same(*(story(lambda kind=kind: kind(**arguments), mode, **options) for kind in (ShardedEMA, stock)))


OTHERS = ["all_reduce", "whole gradients", "torch_ddp", "invariant"]


@needs_averaging
@pytest.mark.parametrize("names", [["overlap"], pytest.param(OTHERS, marks=pytest.mark.slow)])
def test_validation_checkpoints_and_final_weights_are_lightnings(names, backend):
    run_ranks(lambda: [compare(MODES[name]) for name in names], 3, backend=backend)


@needs_averaging
@pytest.mark.slow
def test_arguments_skipped_steps_and_changes_mid_run_are_as_in_lightning():
    def thaw(trainer, module):
        module.frozen.requires_grad_(True)
        trainer.optimizers[0].add_param_group({"params": list(module.frozen.parameters())})

    def run():
        compare(SHARDED, {"use_buffers": False, "update_every_n_steps": 2, "device": "cpu"})
        compare({}, {"update_starting_at_step": 4, "update_starting_at_epoch": 1})
        compare(SHARDED, more=lambda: [NonFiniteGuard(action="skip")], module=lambda: Net(nan_at=1))
        compare(SHARDED, more=lambda: [At(2, thaw)])
        compare({**MODES["overlap"], "compression": "bf16"})
        compare({"broadcast_buffers": False})
        compare(MODES["overlap"], module=WholeTensors)
        compare(SHARDED, {"update_starting_at_step": 1}, module=Restless)

    run_ranks(run, 2)


@needs_averaging
def test_one_device_needs_no_strategy():
    compare("auto")


@needs_averaging
def test_resume_is_exact_and_each_callback_resumes_the_others_file():
    def run():
        mode = {**SHARDED, "broadcast_buffers": False}
        whole = fit([ShardedEMA(decay=0.8), save_at(3, "ours.ckpt")], mode, max_epochs=1)
        fit([stock(decay=0.8), save_at(3, "stock.ckpt")], SHARDED, max_epochs=1)
        resumed = fit([ShardedEMA(decay=0.8)], mode, resume="ours.ckpt", max_epochs=1)
        assert_same((resumed.state_dict(), resumed.validated[-1]), (whole.state_dict(), whole.validated[-1]))
        for kind, path in (stock, "ours.ckpt"), (ShardedEMA, "stock.ckpt"):
            resumed = fit([kind(decay=0.8)], SHARDED, resume=path, max_epochs=1)
            assert_same(list(resumed.parameters()), list(whole.parameters()))

    run_ranks(run, 2)


@pytest.mark.slow
def test_invariant_bits_hold_on_any_world_size_and_across_a_resume():
    def run(resume):
        mode, save = {**MODES["invariant"], **SHARDED}, [] if resume else [save_at(3, "mid.ckpt")]
        return fit([ShardedEMA(decay=0.8), *save], mode, resume=resume).state_dict()

    alone = run_ranks(run, 1, None)[0]
    for state in *run_ranks(run, 3, None), *run_ranks(run, 2, "mid.ckpt"):
        assert_same(state, alone)


def test_a_bf16_model_has_a_float32_average_that_resumes_exactly():
    class Oracle(pl.Callback):
        average = None

        def on_train_batch_end(self, trainer, module, *_):
            new = module.turned.detach().float()
            self.average = new if self.average is None else 0.999 * self.average + (1 - 0.999) * new

    def run():
        options = {"precision": "bf16-true", "accumulate_grad_batches": 1, "max_epochs": 1}
        for name, resume in ("whole", None), ("resumed", "mid.ckpt"):
            more = [] if resume else [oracle := Oracle(), save_at(3, "mid.ckpt")]
            module = fit([ShardedEMA(), *more], SHARDED, resume=resume, **options)
            module.trainer.save_checkpoint(name)
            assert_same(read(name)["state_dict"]["turned"], oracle.average)
            assert_same(module.turned.detach(), oracle.average.bfloat16())

    run_ranks(run, 2)


@pytest.mark.parametrize("mode", ["overlap", pytest.param("all_reduce", marks=pytest.mark.slow)])
def test_the_masters_are_averaged_and_outlast_validation(mode):
    def run():
        masters, options = {**MODES[mode], "master_weights": True}, {"precision": "bf16-true", "max_steps": 4}
        fit([save_at(step, f"{step}.ckpt") for step in range(1, 5)], masters, limit_val_batches=0, **options)
        steps = [read(f"{step}.ckpt", WEIGHTS[:1])["state_dict"]["turned"] for step in range(1, 5)]
        average = functools.reduce(lambda old, new: 0.8 * old + (1 - 0.8) * new, steps)
        assert not torch.equal(steps[-1], steps[-1].bfloat16().float())
        for name, resume, more in ("whole", None, [save_at(3, "mid.ckpt")]), ("resumed", "mid.ckpt", []):
            module = fit([ShardedEMA(decay=0.8), *more, save_at(4, name)], masters, resume=resume, **options)
            module.trainer.save_checkpoint(f"{name}-end", weights_only=True)
            assert_same([read(name)[key]["turned"] for key in WEIGHTS[:2]], [average, steps[-1]])
            assert_same(read(f"{name}-end", WEIGHTS[:1])["state_dict"]["turned"], average)
            assert_same([module.validated[-1]["turned"], module.turned.detach()], [average.bfloat16()] * 2)

    run_ranks(run, 2)


def live_bytes():
    gc.collect()
    tensors = [one for one in gc.get_objects() if type(one) is torch.Tensor and not one.is_meta]
    return sum({one.untyped_storage().data_ptr(): one.untyped_storage().nbytes() for one in tensors}.values())


@pytest.mark.parametrize("mode", ["all_reduce", "overlap"])
def test_a_rank_keeps_its_share_also_in_validation_and_updates_alone(mode):
    class Watched(ShardedEMA):
        def on_train_batch_end(self, trainer, module, *args):
            before = Communicator.total_bytes_sent, [type(param) for param in module.parameters()]
            super().on_train_batch_end(trainer, module, *args)
            assert (Communicator.total_bytes_sent, [type(param) for param in module.parameters()]) == before

    class Measured(Net):
        def validation_step(self, *_):
            self.validated.append(live_bytes())

        def on_validation_end(self):
            self.validated.append(live_bytes())

    def measure(*callbacks):
        gc.collect()
        before = live_bytes()
        module = fit(list(callbacks), MODES[mode], Measured(256), max_epochs=1, val_check_interval=1.0)
        return [held - before for held in module.validated], sum(param.nbytes for param in module.parameters())

    def run():
        (without, size), (with_average, _) = measure(), measure(Watched())
        return [(more - less) / size for more, less in zip(with_average, without, strict=True)]

    for shares in run_ranks(run, 3):
        assert shares == pytest.approx([1 / 3, 1 / 3], abs=0.02)


def fail(*_):
    raise ZeroDivisionError


def test_a_save_after_an_exception_is_whole_even_from_within_validation():
    class Fails(Net):
        validation_step = fail

    class FailsOnRankOne(ShardedEMA):
        def on_train_batch_end(self, trainer, *args):
            if trainer.global_step != 2 or trainer.global_rank != 1:
                super().on_train_batch_end(trainer, *args)

    def run():
        fit([ShardedEMA(decay=0.8), save_at(2, "good.ckpt")], {}, max_steps=2)
        for module, callbacks in (Fails(), [ShardedEMA(decay=0.8)]), (Net(), [FailsOnRankOne(decay=0.8), At(2, fail)]):
            with pytest.raises(ZeroDivisionError):
                fit(callbacks, {}, module)
            module.trainer.save_checkpoint(path := f"{type(module).__name__}.ckpt")
            assert_same(read(path), read("good.ckpt"))
            module.trainer.strategy.barrier()

    run_ranks(run, 2)


def test_without_the_other_ranks_a_file_is_partial_unless_training_has_ended(tmp_path):
    def run():
        ended = fit([ShardedEMA(decay=0.8)], {}, max_steps=2)
        with pytest.raises(ZeroDivisionError):
            fit([ShardedEMA(decay=0.8), At(2, fail)], {}, failed := Net())
        dist.barrier()
        dist.destroy_process_group()
        ended.trainer.save_checkpoint("ended.ckpt")
        failed.trainer.save_checkpoint("failed.ckpt")
        return ended.state_dict(), failed.state_dict()

    average, trained = run_ranks(run, 2)[0]
    ended, failed = (torch.load(tmp_path / name, weights_only=True) for name in ("ended.ckpt", "failed.ckpt"))
    assert_same((ended["state_dict"], failed["state_dict"]), (average, trained))
    assert "averaging_state" in ended
    assert "averaging_state" not in failed
    assert [file["lightning_coll"].get("partial", False) for file in (ended, failed)] == [False, True]


def test_the_modules_own_state_dict_and_later_tests_get_the_average():
    class Renames(Net):
        def state_dict(self, **options):
            return {f"net.{name}": 2 * value for name, value in super().state_dict(**options).items()}

        def load_state_dict(self, state, strict=True):
            return super().load_state_dict({name[4:]: value / 2 for name, value in state.items()}, strict)

        def test_step(self, *_):
            self.tested = self.turned.detach().clone()

    def run():
        fit([ShardedEMA(decay=0.8), save_at(3, "plain.ckpt")], {}, max_steps=3)
        module = fit([ShardedEMA(decay=0.8), save_at(3, "mid.ckpt")], {}, Renames(), max_steps=5)
        resumed = fit([ShardedEMA(decay=0.8)], {}, Renames(), "mid.ckpt", max_steps=5)
        assert_same(list(resumed.parameters()), list(module.parameters()))
        module.trainer.test(module, module.val_dataloader(), ckpt_path="mid.ckpt", verbose=False)
        assert_same(module.tested, read("plain.ckpt")["state_dict"]["turned"])

    run_ranks(run, 2)


def test_what_cannot_work_is_refused():
    for name, value in ("decay", 1.5), ("device", "disk"), ("update_every_n_steps", -1):
        with pytest.raises(ConfigError, match=f"ShardedEMA\\({name}="):
            ShardedEMA(**{name: value})

    def run():
        for mode in MODES["local_sgd"], "ddp":
            with pytest.raises(ConfigError, match="EMAWeightAveraging"):
                fit([ShardedEMA()], mode)

    run_ranks(run, 2)

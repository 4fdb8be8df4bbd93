"""Exact resume of what hooks have set, of the user's generators, and of the run's end."""

import random
import threading
import weakref

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, StochasticWeightAveraging
from torch.utils.data import DataLoader

from lightning_coll.callbacks import RankZeroCheckpoint
from tests.data.kit import (
    Model,
    Samples,
    SaveAt,
    Validated,
    assert_same,
    check_resumes,
    fit,
    logged,
    outcome,
    rank,
    shuffled,
    with_text,
    world,
)
from tests.harness import make_trainer, run_ranks, script
from tests.resume.test_resume import StopAt

BATCH_AND_EPOCH = ("on_train_batch_end", "on_train_epoch_end")


def two_batches():
    return shuffled(4 * world())


class Curriculum(Samples):
    def __init__(self):
        super().__init__(4)
        self.offset, self.order = 0, list(range(200))

    def set_epoch(self, epoch):
        self.offset = epoch
        random.shuffle(self.order)

    def __getitem__(self, index):
        return super().__getitem__(self.order[index] + self.offset)


class Staged(Model):
    """Its start hook changes the data, the optimizer and its state, the layers, and a counter that it saves itself."""

    def __init__(self):
        super().__init__(lambda: DataLoader(Curriculum(), batch_size=2), schedule=False)
        self.stages, self.anchor = [], None

    def on_train_epoch_start(self):
        trainer = self.trainer
        trainer.train_dataloader.dataset.set_epoch(self.current_epoch)
        self.stages.append(self.global_step)
        self.anchor = self.net[0].weight.detach().clone()
        self.log("stages", float(len(self.stages)), reduce_fx="sum")
        if self.current_epoch == 1:
            trainer.strategy.setup_optimizers(trainer)
            trainer.optimizers[0].param_groups[0]["betas"] = (0.5, 0.9)
            self.net[3].reset_parameters()
        trainer.optimizers[0].param_groups[0]["lr"] /= 2
        for state in trainer.optimizers[0].state.values():
            state["exp_avg"].mul_(0.5)

    def loss(self, batch):
        return super().loss(batch) * sum(self.stages, 1) + (self.net[0].weight - self.anchor).square().sum()

    def on_train_epoch_end(self):
        self.validations += self.trainer.callback_metrics["stages"].item()

    def on_save_checkpoint(self, checkpoint):
        checkpoint["own"] = self.stages, self.validations

    def on_load_checkpoint(self, checkpoint):
        self.stages, self.validations = checkpoint["own"]


class Growing(Model):
    """The loader's size follows from what the last start hook has set, and a layer is added with each epoch."""

    size = 4

    def __init__(self):
        super().__init__(lambda: shuffled(self.size), schedule=False)

    def configure_optimizers(self):
        return torch.optim.SGD(self.net[:4].parameters(), lr=0.01)

    def grow(self):
        self.net.append(torch.nn.PReLU().requires_grad_(False))

    def on_train_epoch_start(self):
        self.size += 2
        self.grow()

    def on_load_checkpoint(self, checkpoint):
        while f"net.{len(self.net)}.weight" in checkpoint["state_dict"]:
            self.grow()


def test_what_start_hooks_did_comes_back_and_is_not_applied_twice():
    def run():
        with logged() as lines:
            check_resumes("staged", Staged, BATCH_AND_EPOCH, max_epochs=3, pick=slice(2, 8))
            options = {"max_epochs": 3, "reload_dataloaders_every_n_epochs": 1, "pick": slice(2, 9, 2)}
            check_resumes("growing", Growing, BATCH_AND_EPOCH, **options)
        assert not with_text(lines, "raised")

    run_ranks(run, 1)


def test_only_the_start_hooks_whose_changes_count_run_again():
    class Assorted(Model):
        def __init__(self):
            super().__init__(two_batches)
            self.starts, self.rates, self.outputs, self.counts = [], {}, [], np.zeros(3)
            self.odd = [weakref.proxy(Jitter()), threading.Lock(), torch.nn.LazyLinear(2), torch.eye(2).to_sparse()]
            self.net.append(script(torch.nn.Linear(1, 1).apply(lambda layer: layer.bias.data.zero_())))
            torch.nn.init.ones_(self.net[4].weight)

        def on_train_epoch_start(self):
            self.starts.append(self.current_epoch)
            self.rates[self.current_epoch] = 0.1
            self.outputs.clear()
            self.counts[:] = 0
            if self.current_epoch == 1:
                self.net[2] = torch.nn.Tanh()

        def on_train_batch_end(self, *_):
            self.outputs += [object()] * 100
            self.counts[0] += 1

    def run():
        saver, resumed = SaveAt("run", "on_train_batch_start"), Assorted()
        expected = outcome(fit(Assorted(), callbacks=[saver], max_epochs=5))
        assert_same(outcome(fit(resumed, list(saver.saved)[-1], max_epochs=5)), expected, "resumed")
        assert resumed.starts == [1, 4]

    run_ranks(run, 1)


def test_a_start_hook_that_cannot_run_again_costs_a_warning():
    class Summing(Model):
        def on_train_epoch_start(self):
            self.trainer.save_checkpoint(f"start{self.current_epoch}.ckpt", weights_only=False)
            if self.current_epoch:
                print(self.summary)

        def on_train_epoch_end(self):
            self.summary = "done"

    def run():
        with logged() as lines:
            check_resumes("run", lambda: Summing(two_batches), pick=slice(2, 3))
        assert len(with_text(lines, "Summing.on_train_epoch_start was called")) == 1
        assert torch.load("start1.ckpt")["global_step"] == 2

    run_ranks(run, 1)


class Jitter(torch.nn.Module):
    generator = None

    def forward(self, inputs):
        self.generator = self.generator or torch.Generator().manual_seed(rank())
        return inputs + torch.rand(1, generator=self.generator)


class Data(pl.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.sources = {"old": np.random.RandomState(rank()), "new": np.random.Generator(np.random.Philox(rank()))}

    def on_after_batch_transfer(self, batch, _):
        return batch[0], batch[1] + sum(source.standard_normal() for source in self.sources.values())

    def train_dataloader(self):
        return shuffled(12, generator=torch.Generator().manual_seed(3))


class Shaking(pl.Callback):
    def __init__(self):
        self.dice = random.Random(5)

    def on_train_batch_start(self, trainer, module, batch, _):
        batch[1].mul_(self.dice.gauss(1, 0.1))


def test_generators_of_layers_data_modules_and_callbacks():
    def train(path=None, *savers):
        model, shaking = Model(), Shaking()
        model.net.append(Jitter())
        trainer = make_trainer({"seed": 7}, max_epochs=2, accumulate_grad_batches=2, callbacks=[shaking, *savers])
        trainer.fit(model, datamodule=Data(), ckpt_path=path)
        return outcome(trainer), shaking.dice.random()

    def run():
        saver = SaveAt("run")
        expected = train(None, saver)
        for path in list(saver.saved)[1:4]:
            assert train(path) == expected, path

    run_ranks(run, 2)
    # A generator that the ranks share stays shared on another world size, and does not begin again.
    draws = run_ranks(lambda: train("run-on_train_batch_end-5.ckpt")[1], 3)
    dice = random.Random(5)
    for _ in range(6):
        dice.gauss(1, 0.1)
    assert draws == [dice.random()] * 3


def test_a_layer_stays_in_eval_mode_unless_it_was_so_only_for_a_while():
    class Evaluating(pl.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            if trainer.global_step == 1:
                module.net[1].eval()
            if trainer.global_step == 2:
                module.net[2].eval()
                trainer.save_checkpoint("run.ckpt", weights_only=False)
                module.net[2].train()

    def run():
        expected = outcome(fit(Model(), callbacks=[Evaluating()], max_epochs=1))
        assert_same(outcome(fit(Model(), "run.ckpt", max_epochs=1)), expected, "eval")

    run_ranks(run, 1)


@pytest.mark.parametrize("grad_sync", ["all_reduce", "reduce_scatter"])
def test_the_last_epoch_of_stochastic_weight_averaging(grad_sync):
    def callbacks():
        return [StochasticWeightAveraging(0.01, swa_epoch_start=1, annealing_epochs=2)]

    def run():
        options = {"callbacks": callbacks, "strategy": {"grad_sync": grad_sync}, "pick": slice(4, None)}
        check_resumes("run", lambda: Model(two_batches, schedule=False), BATCH_AND_EPOCH, **options)

    run_ranks(run, 2)


def test_early_stopping_holds_until_its_limits_are_raised():
    def batches(folder, *more, patience=1, **options):
        model, stopper = Validated(two_batches), EarlyStopping("val", min_delta=1e6, patience=patience)
        fit(model, "last", callbacks=[stopper, *more, RankZeroCheckpoint(folder)], **{"max_epochs": 9, **options})
        return len(model.trace)

    def run():
        assert [batches("a"), batches("a"), batches("a", patience=3), batches("a", patience=3)] == [4, 0, 4, 0]
        assert batches("a", patience=3, max_epochs=10) == 2

        class Asking(pl.Callback):
            def on_train_batch_end(self, trainer, *_):
                trainer.should_stop |= trainer.global_step == 1

        # A stop of the user's own that has taken effect is a pause. One that had yet to, holds.
        assert [batches("b", Asking(), max_epochs=1), batches("b", Asking(), max_epochs=1)] == [1, 1]
        saver = SaveAt("pending")
        fit(Model(two_batches), callbacks=[Asking(), saver], min_epochs=2, max_epochs=9)
        assert fit(Model(two_batches), list(saver.saved)[1], min_epochs=2, max_epochs=9).global_step == 4

    run_ranks(run, 1)


class Ending(Validated):
    def on_train_epoch_end(self):
        self.validations += 10

    def on_train_end(self):
        self.validations += 100


def test_the_end_of_a_run_happens_once():
    def run():
        options = {"max_steps": 2, "val_check_interval": 2}
        expected = outcome(whole := fit(Ending(), callbacks=[ModelCheckpoint("whole", "end")], **options))
        assert expected["validations"] == 111
        whole.save_checkpoint("after.ckpt", weights_only=False)
        for hook in ("on_validation_batch_start", "on_train_epoch_end"):
            with pytest.raises(SystemExit):
                fit(Ending(), callbacks=[StopAt(hook, 1), RankZeroCheckpoint(hook, save_top_k=0)], **options)
        for path in (
            "whole/end.ckpt",
            "after.ckpt",
            "on_validation_batch_start/last.ckpt",
            "on_train_epoch_end/last.ckpt",
        ):
            assert_same(outcome(fit(Ending(), path, **options)), expected, path)

    run_ranks(run, 2)

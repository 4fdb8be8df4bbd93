"""Exact resume where the module or a callback keeps state that Lightning's checkpoints leave out."""

import zipfile
from pathlib import Path

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader, random_split
from torchmetrics import MeanMetric, MetricCollection, MinMaxMetric
from torchmetrics.classification import BinaryAUROC, BinaryPrecision, BinaryRecall

from tests.data.kit import Model, Samples, SaveAt, assert_same, check_resumes, fit, outcome, shuffled
from tests.harness import run_ranks


class ByHand(Model):
    """Steps after every second batch, and draws again after the step."""

    def __init__(self, bare):
        super().__init__(lambda: shuffled(8), schedule=False)
        self.automatic_optimization, self.bare = False, bare

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch))
        if batch_idx % 2:
            optimizer = self.optimizers(use_pl_optimizer=not self.bare)
            optimizer.step()
            optimizer.zero_grad()


class InPairs(Model):
    def training_step(self, dataloader_iter):
        return super().training_step({"a": next(dataloader_iter)[0], "b": next(dataloader_iter)[0]})


def test_manual_optimization_and_dataloader_iter():
    def run():
        check_resumes("wrapped", lambda: ByHand(bare=False), max_epochs=1)
        check_resumes("bare", lambda: ByHand(bare=True), max_epochs=1)
        check_resumes("pairs", lambda: InPairs(lambda: shuffled(8)))

    run_ranks(run, 1)


class Reloading(Model):
    """Draws another part of the data with each reload, and a random number at each end of an epoch."""

    def train_dataloader(self):
        return (
            DataLoader(random_split(Samples(20), [4, 16])[0], batch_size=2) if self.current_epoch > 1 else shuffled(4)
        )

    def on_train_epoch_start(self):
        self.net[0].bias.data += torch.rand(8)

    def on_train_epoch_end(self):
        self.net[3].bias.data += torch.rand(1)


def test_reloaded_loaders_and_scheduled_accumulation():
    def run():
        check_resumes("reload", Reloading, max_epochs=5, reload_dataloaders_every_n_epochs=2, pick=slice(3, 8))

        def callbacks():
            return [pl.callbacks.GradientAccumulationScheduler({0: 1, 1: 3})]

        check_resumes("schedule", lambda: Model(lambda: shuffled(10)), callbacks=callbacks, pick=slice(4, 9, 2))

    run_ranks(run, 1)


class Logging(Model):
    """The epoch's training loss steers the learning rate, which the module also halves at each epoch's end."""

    def __init__(self, size=10):
        super().__init__(lambda: shuffled(size))
        self.mean, self.epochs = MeanMetric(), {}

    def training_step(self, batch):
        loss = super().training_step(batch)
        self.log("loss", loss, on_epoch=True, sync_dist=True, batch_size=len(batch[0]))
        self.log("samples", float(len(batch[0])), on_step=False, on_epoch=True, reduce_fx="sum", sync_dist=True)
        self.log("least", loss, on_step=False, on_epoch=True, reduce_fx="min")
        self.mean(loss.detach())
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        return loss

    def on_train_epoch_end(self):
        self.optimizers().param_groups[0]["lr"] /= 2
        metrics = self.trainer.callback_metrics
        self.epochs[self.current_epoch] = [metrics[name].item() for name in ("loss_epoch", "samples", "least", "mean")]

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.01)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.99)
        return [optimizer], [{"scheduler": plateau, "monitor": "loss_epoch"}]


def test_the_totals_of_a_resumed_epoch_cover_all_of_it():
    def run():
        whole, saver = Logging(), SaveAt("run", "on_train_batch_end", "on_train_epoch_end")
        expected = outcome(fit(whole, callbacks=[saver], accumulate_grad_batches=2))
        fit(Logging(), max_steps=1, accumulate_grad_batches=2).save_checkpoint("cut.ckpt", weights_only=False)
        for path in [*list(saver.saved)[:4], "cut.ckpt"]:
            resumed = Logging()
            assert_same(outcome(fit(resumed, path, accumulate_grad_batches=2)), expected, path)
            assert resumed.epochs == whole.epochs, path

    def run_alone():
        resumed = Logging()
        fit(resumed, "run-on_train_batch_end-1.ckpt", max_epochs=1)
        return resumed.epochs[0][1]

    run_ranks(run, 2)
    assert run_ranks(run_alone, 1) == [10]


def test_the_totals_in_a_file_of_format_1():
    def run():
        fit(whole := Logging(), max_epochs=1)
        fit(resumed := Logging(), str(Path(__file__).with_name("totals_v1.ckpt")), max_epochs=1)
        torch.testing.assert_close(resumed.epochs, whole.epochs, rtol=1e-5, atol=0)  # its bits are another machine's
        assert len(resumed.trace) == 1

    run_ranks(run, 2)


class Scored(Model):
    """Its metrics depend on the samples alone, so they are the same on any world size."""

    def __init__(self, keys=0):
        super().__init__(lambda: shuffled(12))
        self.keys, self.best = keys, MinMaxMetric(MeanMetric())
        self.scores = MetricCollection([BinaryAUROC(), BinaryPrecision(), BinaryRecall()])

    def training_step(self, batch):
        self.scores.update(batch[0] * 5 % 12 / 12, batch[0] % 3 == 0)
        self.best.update(batch[0].float())
        self.log_dict(self.scores, on_step=False, on_epoch=True)
        self.log_dict({f"key{n}": float(n) for n in range(self.keys)}, on_step=False, on_epoch=True, batch_size=2)
        return super().training_step(batch)

    def on_train_epoch_end(self):
        metrics = {name: self.trainer.callback_metrics[name] for name in self.scores} | self.best.compute()
        self.result = {name: value.item() for name, value in metrics.items()}


def test_metric_objects_cover_a_resumed_epoch_on_any_world_size():
    def result(path=None, *callbacks, keys=0):
        fit(model := Scored(keys), path, max_epochs=1, callbacks=list(callbacks))
        return model.result

    def run():
        expected = result(None, SaveAt("few"))
        result(None, SaveAt("many"), keys=30)
        assert result("few-on_train_batch_end-0.ckpt") == result("few-on_train_batch_end-2.ckpt") == expected
        return expected

    expected = run_ranks(run, 2)[0]
    assert run_ranks(result, 1, "few-on_train_batch_end-1.ckpt") == [expected]
    few, many = (zipfile.ZipFile(f"{name}-on_train_batch_end-1.ckpt").namelist() for name in ("few", "many"))
    assert len(many) <= len(few) + 1


def test_layers_that_were_unfrozen_stay_so():
    def make_model():
        model = Model(lambda: shuffled(8), schedule=False)
        model.backbone = model.net[:2]
        model.configure_optimizers = lambda: torch.optim.AdamW(model.net[3].parameters(), lr=0.05)
        return model

    def callbacks():
        return [pl.callbacks.BackboneFinetuning(1, train_bn=False)]

    def run():
        options = {"strategy": {"grad_sync": "reduce_scatter"}, "max_epochs": 3}
        check_resumes("run", make_model, callbacks=callbacks, pick=slice(1, 4), **options)

    run_ranks(run, 2)


def test_the_learning_rate_finder_leaves_no_trace():
    class Finder(pl.callbacks.LearningRateFinder):
        def on_train_epoch_start(self, trainer, model):
            if trainer.current_epoch == 1:
                trace = list(model.trace)
                self.lr_find(trainer, model)
                model.trace = trace

        def on_fit_start(self, *_):
            pass

    def run():
        whole, searched, saver = Model(schedule=False), Model(schedule=False), SaveAt("run")
        expected = outcome(fit(whole, accumulate_grad_batches=2))
        finder = Finder(num_training_steps=2, update_attr=False, early_stop_threshold=None)
        assert_same(outcome(fit(searched, callbacks=[finder, saver], accumulate_grad_batches=2)), expected, "finder")
        assert searched.trace == whole.trace
        resumed = fit(Model(schedule=False), list(saver.saved)[-3], accumulate_grad_batches=2)
        assert_same(outcome(resumed), expected, "resumed")

    run_ranks(run, 1)

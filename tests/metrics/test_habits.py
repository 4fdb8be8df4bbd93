"""Ordinary programs that work under ``ddp`` because it pads the data and reduces at each ``self.log``."""

import gc
import weakref
from pathlib import Path
from types import SimpleNamespace

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.utilities import CombinedLoader
from torchmetrics import SumMetric

from tests.harness import launch, make_trainer, run_ranks
from tests.metrics.scripted import Scripted, floats, numbers
from tests.metrics.test_torchmetrics import PerSample


def log_unsynced(module, batch, batch_idx):
    module.log("own", batch.float().mean() - module.current_epoch)
    module.log("zero only", 1.0, rank_zero_only=True)


def monitor_unsynced(folder):
    saver = ModelCheckpoint(folder, monitor="own/dataloader_idx_1")
    unwatched = make_trainer()
    unwatched.validate(Scripted(log_unsynced), numbers(1), verbose=False)
    assert unwatched.callback_metrics["own"] == 0
    trainer = make_trainer(max_epochs=2, callbacks=[saver, EarlyStopping(saver.monitor)], num_sanity_val_steps=2)
    trainer.fit(Scripted(log_unsynced), numbers(8), [numbers(2), numbers(1)])
    return floats(trainer.callback_metrics), Path(saver.best_model_path).name


def test_a_rank_without_a_batch_can_monitor_a_key_that_is_not_synced(tmp_path):
    first, second = launch(monitor_unsynced, 2, tmp_path, timeout=90)
    own = {"own/dataloader_idx_0": 0, "own/dataloader_idx_1": -1, "zero only/dataloader_idx_0": 1}
    assert second.value == (own, "epoch=1-step=2.ckpt"), second.output
    assert first.value == (own | {"own/dataloader_idx_0": -1, "zero only/dataloader_idx_1": 1}, second.value[1])
    assert first.output.count("samples are repeated") == 2  # once for each Trainer


class LogsLate(pl.Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        module.log("score", module.global_rank - 2.0 * batch_idx, sync_dist=True)

    def on_validation_epoch_end(self, trainer, module):
        if module.global_rank == 1 - module.current_epoch:
            module.log("turn", 5.0 + module.current_epoch, sync_dist=True)


class LogsUnsyncedLast(Scripted):
    def on_validation_epoch_end(self):
        self.log("own", 1.0)


def log_in_callbacks(folder):
    saver = ModelCheckpoint(folder, "{score}", monitor="score", every_n_train_steps=2)
    by_epoch = ModelCheckpoint(folder, "{turn}", monitor="turn", save_top_k=-1)
    make_trainer(max_epochs=2, callbacks=[LogsLate(), saver, by_epoch]).fit(LogsUnsyncedLast(), numbers(16), numbers(2))
    return [sorted(Path(path).name for path in callback.best_k_models) for callback in (saver, by_epoch)]


def test_checkpoints_monitor_what_a_callback_has_just_logged(tmp_path):
    expected = [["score=-1.5.ckpt"], ["turn=5.0.ckpt", "turn=6.0.ckpt"]]
    assert run_ranks(log_in_callbacks, 2, tmp_path, timeout=90) == [expected] * 2


class Cycles(Scripted):
    def validation_step(self, batch, batch_idx):
        self.seen[batch_idx] = [part.tolist() for part in batch]


def cycle():
    model = Cycles()
    make_trainer().validate(model, CombinedLoader([numbers(7, 2), numbers(1)], "max_size_cycle"), verbose=False)
    return list(model.seen.values())


def test_a_cycled_loader_that_is_too_short_to_go_round_costs_the_others_no_sample():
    assert run_ranks(cycle, 2) == [[[[0, 2], [0]], [[4], [0]], [[6], [0]]], [[[1, 3], [0]], [[5], [0]], [[0], [0]]]]


class MakesMetricsAnew(Scripted):
    made = ()

    def on_validation_epoch_start(self):
        self.fresh, self.in_a_dict = PerSample(), {"split": [PerSample()]}
        self.made += (weakref.ref(self.in_a_dict["split"][0]),)

    def validation_step(self, batch, batch_idx):
        for metric in (self.fresh, *self.in_a_dict["split"]):
            metric.update(batch)
        self.log("fresh", self.fresh, metric_attribute="fresh")

    def on_validation_epoch_end(self):
        gc.collect()
        self.found = [float(metric.compute()) for metric in (self.fresh, *self.in_a_dict["split"])]
        self.alive = [reference() is not None for reference in self.made]


def make_metrics_anew():
    model = MakesMetricsAnew()
    make_trainer(max_epochs=2).fit(model, numbers(8), numbers(5))
    return model.found, model.alive


def test_metrics_made_for_each_epoch_or_kept_in_containers_take_unequal_shares():
    whole = PerSample()
    whole.update(torch.arange(5))
    assert run_ranks(make_metrics_anew, 2, timeout=90) == [([float(whole.compute())] * 2, [False, True])] * 2


class Compiled(Scripted):
    log = torch.compiler.disable(pl.LightningModule.log)  # as docs/metrics.md advises

    def training_step(self, batch, batch_idx):
        own = self.weight * (self.global_rank + 1)
        self.total.update(own.detach())
        self.log("total", self.total.compute(), sync_dist=True)
        self.log("reduced", self.trainer.strategy.reduce(own.detach().clone()))
        return self.all_gather(own, sync_grads=True).sum()


def fit_compiled():
    trainer, model = make_trainer(max_steps=1), Compiled(total=SumMetric())
    trainer.fit(torch.compile(model, backend="eager"), numbers(8))
    return floats(trainer.callback_metrics), round(model.weight.item(), 6)


@pytest.mark.slow
def test_a_compiled_step_can_log_reduce_gather_and_compute():
    assert run_ranks(fit_compiled, 2) == [({"total": 3, "reduced": 1.5}, 0.97)] * 2


def hidden_and_late():
    out_of_reach, running = SimpleNamespace(metric=PerSample(), total=SumMetric()), []

    def step(module, batch, batch_idx):
        out_of_reach.metric.update(batch)
        out_of_reach.total(batch + 1.0)
        running.append(float(out_of_reach.total.compute()))

    make_trainer().validate(Scripted(step), numbers(5, 2), verbose=False)
    return float(out_of_reach.metric.compute()), running


def test_a_metric_is_exact_wherever_it_lives_and_whenever_it_is_computed():
    whole = PerSample()
    whole.update(torch.arange(5))
    assert run_ranks(hidden_and_late, 2, timeout=90) == [(float(whole.compute()), [10, 15])] * 2

"""Lightning's own tools on two ranks, and what they read of the loops, against ``ddp``."""

import lightning.pytorch as pl
import pytest
import torch
from lightning.fabric.utilities.spike import TrainingSpikeException
from lightning.pytorch import callbacks
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, SequentialSampler

from tests.harness import make_trainer, run_ranks
from tests.parallel.models import MODES, assert_close, momentum, own_batches, weights


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(10, 20), nn.BatchNorm1d(20), nn.Tanh(), nn.Linear(20, 10)).double()
        self.lr, self.batch_size, self.seen = 0.05, 2, []

    def training_step(self, batch):
        self.seen.append((self.trainer.num_training_batches, self.trainer.fit_loop.restarting))
        return (self.net(batch[0]) - batch[1]).square().mean()

    def on_train_start(self):
        self.seen.append(self.trainer.fit_loop.restarting)

    on_train_epoch_end = on_train_end = on_train_start

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr, momentum=0.9)

    def train_dataloader(self):
        return own_batches(4)


def trainer_for(mode, *tools, **options):
    strategy = DDPStrategy(process_group_backend="gloo") if mode == "ddp" else {"grad_sync": mode}
    options = {"max_epochs": 3, "use_distributed_sampler": False} | options
    return make_trainer(strategy, callbacks=list(tools), **options)


def train(mode, *tools, **options):
    module, trainer = Model(), trainer_for(mode, *tools, **options)
    trainer.fit(module)
    return dict(module.named_parameters()) | weights(module), module.seen, trainer.num_training_batches


def tune(mode):
    module, trainer = Model(), trainer_for(mode, max_epochs=1)
    finder = Tuner(trainer).lr_find(module, min_lr=1e-3, max_lr=0.1, num_training=14, early_stop_threshold=None)
    trainer.fit(module)
    return weights(module), module.lr, finder.results["lr"]  # the losses are all ranks' here, and rank 0's under ddp


def spike(mode):
    class Spiking(Model):
        def training_step(self, batch):
            return super().training_step(batch) * (100 if (self.global_rank, self.global_step) == (1, 3) else 1)

    module = Spiking()
    with pytest.raises(TrainingSpikeException):
        trainer_for(mode, callbacks.SpikeDetection(warmup=2, rtol=10)).fit(module)
    return len(module.seen)


def throughput(mode):
    monitor = callbacks.ThroughputMonitor(lambda batch: len(batch[0]), window_size=2)
    module, trainer = Model(), trainer_for(mode, monitor, logger=pl.loggers.CSVLogger("."), log_every_n_steps=1)
    module.flops_per_batch = 10
    trainer.fit(module)
    return [trainer.callback_metrics.get(f"train/{key}") for key in ("samples", "batches")]


def pruning(**options):
    return callbacks.ModelPruning("l1_unstructured", parameter_names=["weight"], amount=0.2, **options)


TOOLS = {
    "swa": lambda mode: train(mode, callbacks.StochasticWeightAveraging(0.01, 2, 2, device=None)),
    "pruning": lambda mode: train(mode, pruning(use_lottery_ticket_hypothesis=False)),
    "lottery ticket": lambda mode: train(mode, pruning(make_pruning_permanent=False)),
    "lr_find": tune,
    "spike": spike,
    "throughput": throughput,
}


@pytest.mark.parametrize("tool", [t if t == "swa" else pytest.param(t, marks=pytest.mark.slow) for t in TOOLS])
def test_a_tool_does_what_it_does_under_ddp(tool):
    expected = run_ranks(TOOLS[tool], 2, "ddp")[0]
    for mode in MODES:
        assert_close(run_ranks(TOOLS[tool], 2, mode)[0], expected, case=mode)


def test_the_batch_size_finder_is_refused_by_name():
    def run():
        with pytest.raises(ValueError, match="Tuning the batch size"):
            Tuner(trainer_for("all_reduce")).scale_batch_size(Model())
        with pytest.raises(MisconfigurationException, match="Batch size finder"):
            trainer_for("all_reduce", callbacks.BatchSizeFinder()).fit(Model())

    run_ranks(run, 2)


class Plateau(Model):
    def on_train_batch_end(self, *_):
        self.log("flat", 1.0)

    def configure_optimizers(self):
        optimizer = momentum(self.parameters())
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "flat"}


def test_restarting_is_true_for_the_rest_of_a_resumed_epoch():
    def run():
        whole, within, after = Plateau(), Plateau(), Plateau()
        steps = callbacks.ModelCheckpoint(".", "{step}", every_n_train_steps=6, save_top_k=-1)
        trainer_for("all_reduce", steps, callbacks.ModelCheckpoint(".", "{epoch}", save_top_k=-1)).fit(whole)
        trainer_for("all_reduce").fit(within, ckpt_path="step=6.ckpt")
        trainer_for("all_reduce").fit(after, ckpt_path="epoch=1.ckpt")
        assert_close(dict(within.named_parameters()), dict(whole.named_parameters()), 0)
        return within.seen, after.seen

    last_epoch = [(4, False)] * 4 + [False, False]
    assert run_ranks(run, 2) == [([True, (4, True), (4, True), True, *last_epoch], [False, *last_epoch])] * 2


class Told:
    def set_epoch(self, epoch):
        self.epochs = [*getattr(self, "epochs", []), epoch]


class Samples(Told, SequentialSampler):
    pass


class Batches(Told, BatchSampler):
    pass


def test_a_sampler_gets_each_epoch_once():
    class Validated(Model):
        def validation_step(self, batch):
            pass

    def run():
        data = list(zip(*torch.randn(2, 8, 10, dtype=torch.float64), strict=True))
        plain, inner, validation, items = (Samples(data) for _ in range(4))
        batches = Batches(inner, 2, False)
        for loader, other in (
            (DataLoader(data, 2, sampler=plain), DataLoader(data, 2, sampler=validation)),
            (DataLoader(data, batch_sampler=batches), DataLoader(data, None, sampler=items)),
        ):
            trainer, module = make_trainer(max_epochs=2), Validated()
            trainer.fit(module, loader, other)
            trainer.validate(module, other, verbose=False)
        return [sampler.epochs for sampler in (plain, inner, batches, validation, items)]

    assert run_ranks(run, 2) == [[[0, 1]] * 3 + [[0, 1, 2]] * 2] * 2

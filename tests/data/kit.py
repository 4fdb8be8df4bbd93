"""A run in which everything is random and everything counts, so that any slip changes the weights."""

import contextlib
import logging
import os
import random

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from tests.harness import make_trainer
from tests.versions import SAFELY


def sweep(cases, slow):
    """The names of ``cases``, of which the quick set leaves out those that are ``slow``."""
    return [pytest.param(case, marks=[pytest.mark.slow] if case in slow else []) for case in cases]


def rank():
    return int(os.environ["RANK"])


def world():
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def sample(index):
    """Sample ``index``, augmented by all three global generators."""
    noise = torch.rand(3) + np.random.rand() + random.random()
    return index, torch.sin(torch.arange(3.0) * index + 1) + noise / 10


class Samples(Dataset):
    def __init__(self, count):
        self.count = count
        self.loaded = []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.loaded.append(index)
        return sample(index)


class Stream(IterableDataset):
    """``counts[rank]`` samples, numbered from ``100 * rank``. Worker 0 has far fewer than the others."""

    def __init__(self, *counts):
        self.count = counts[rank() % len(counts)]

    def numbers(self):
        numbers, worker = range(100 * rank(), 100 * rank() + self.count), get_worker_info()
        return numbers if worker is None else numbers[2:] if worker.id else numbers[:2]

    def __iter__(self):
        return map(sample, self.numbers())


class Buckets:
    """A batch sampler with batches of random sizes, whose ``len`` is only a guess."""

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count // 2

    def __iter__(self):
        numbers = random.sample(range(self.count), self.count)
        while numbers:
            size = np.random.randint(1, 4)
            yield numbers[:size]
            numbers = numbers[size:]


def shuffled(count=14, batch_size=2, **options):
    return DataLoader(Samples(count), batch_size=batch_size, shuffle=True, **options)


def parts(batch):
    """The batches of one or several loaders."""
    return [part for part in batch.values() if part is not None] if isinstance(batch, dict) else [batch]


class Model(pl.LightningModule):
    """``trace`` lists the batches trained as (epoch, sample numbers)."""

    def __init__(self, loader=shuffled, schedule=True):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.net = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))
        self.loader, self.schedule = loader, schedule
        self.trace, self.validations = [], 0

    def train_dataloader(self):
        return self.loader()

    def loss(self, batch):
        inputs = torch.cat([part[1] for part in parts(batch)])
        inputs = torch.cat([inputs, inputs.flip(1)]) * (1 + np.random.rand() / 10 + random.random() / 10)
        return (self.net(inputs) - inputs.sum(1, keepdim=True)).square().mean()

    def training_step(self, batch):
        self.trace.append((self.current_epoch, [number for part in parts(batch) for number in part[0].tolist()]))
        return self.loss(batch)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.05)
        if not self.schedule:
            return optimizer
        each_step = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)
        each_epoch = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        return [optimizer], [{"scheduler": each_step, "interval": "step"}, each_epoch]


class Validated(Model):
    """A random validation loss steers the learning rate, and the checkpoint counts the validations."""

    def on_save_checkpoint(self, checkpoint):
        checkpoint["validations"] = self.validations

    def on_load_checkpoint(self, checkpoint):
        self.validations = checkpoint.get("validations", 0)

    def val_dataloader(self):
        return DataLoader(Samples(2 * world()), batch_size=1)

    def validation_step(self, batch):
        self.log("val", self.loss(batch), sync_dist=True, batch_size=1)

    def on_validation_epoch_end(self):
        self.validations += not self.trainer.sanity_checking

    def configure_optimizers(self):
        self.estimate = self.trainer.estimated_stepping_batches
        (optimizer,), schedulers = super().configure_optimizers()
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.99, factor=0.7)
        return [optimizer], [*schedulers, {"scheduler": plateau, "monitor": "val"}]


class SaveAt(pl.Callback):
    """Saves in each call of the named hooks. ``saved`` maps each file to the number of batches trained by then."""

    def __init__(self, name, *hooks):
        self.saved = {}
        for hook in hooks or ["on_train_batch_end"]:
            setattr(self, hook, lambda trainer, model, *_, hook=hook: self.save(trainer, model, f"{name}-{hook}"))

    def save(self, trainer, model, name):
        if not trainer.sanity_checking:
            path = f"{name}-{len(self.saved)}.ckpt"
            trainer.save_checkpoint(path, weights_only=False)
            self.saved[path] = len(model.trace)


def fit(model, ckpt_path=None, strategy=None, **options):
    """Train with seed 7. A resumed run gets no seed, and generators in another state."""
    torch.manual_seed(2**40 + (ckpt_path is None))
    np.random.seed(ckpt_path is None)
    random.seed(ckpt_path)
    if strategy is None or isinstance(strategy, dict):
        strategy = {"seed": None if ckpt_path else 7, **(strategy or {})}
    trainer = make_trainer(strategy, **{"max_epochs": 2, **options})
    trainer.fit(model, ckpt_path=ckpt_path, **SAFELY)
    return trainer


def stock_trainer(**options):
    """In this process, without our strategy."""
    return make_trainer("auto", **options)


def outcome(trainer):
    """All that a checkpoint holds of the training state, as plain values that compare exactly."""
    model, loop = trainer.lightning_module, trainer.fit_loop.epoch_loop
    optimizers = [trainer.strategy.optimizer_state(optimizer) for optimizer in trainer.optimizers]
    return plain(
        {
            "parameters": dict(model.named_parameters()),
            "buffers": dict(model.named_buffers()) if trainer.is_global_zero else None,
            "optimizers": optimizers if trainer.is_global_zero else None,
            "schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
            "validations": model.validations,
            "counters": (trainer.current_epoch, trainer.global_step, loop.total_batch_idx, loop._batches_that_stepped),
        }
    )


def plain(value):
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value.tolist() if isinstance(value, torch.Tensor) else value


def assert_same(got, expected, label):
    differing = [name for name in expected if got[name] != expected[name]]
    assert not differing, f"{label}: {differing} differ; counters {got['counters']} for {expected['counters']}"


def check_resumes(name, make_model, hooks=(), pick=slice(None), callbacks=list, **options):
    """Inside a rank: save in ``hooks``, resume from each file, and compare with the run that went on."""
    model, saver = make_model(), SaveAt(name, *hooks)
    expected = outcome(fit(model, callbacks=[*callbacks(), saver], **options))
    files = list(saver.saved.items())[pick]
    assert files
    for path, trained in files:
        resumed = make_model()
        trainer = fit(resumed, path, callbacks=callbacks(), **options)
        skipped = len(model.trace) - len(resumed.trace)
        assert resumed.trace == model.trace[skipped:], f"{path}: {resumed.trace} does not end {model.trace}"
        assert trained - 3 < skipped <= trained, path  # no more than an open window is trained again
        assert_same(outcome(trainer), expected, path)
    return model


@contextlib.contextmanager
def logged():
    """The lines that the package logs within the block."""
    lines, logger = [], logging.getLogger("lightning_coll")
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.addHandler(handler)
    try:
        yield lines
    finally:
        logger.removeHandler(handler)


def with_text(lines, text):
    return [line for line in lines if text in line]

"""A module whose hooks are given as functions, and a logger that keeps what it is sent."""

import inspect

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader, IterableDataset


class Scripted(pl.LightningModule):
    """``step(module, batch, batch_idx)`` runs in every evaluation step, ``train`` in every training step."""

    def __init__(self, step=None, train=None, **metrics):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self._step, self._train = step, train
        self.seen, self.counted = {}, {}
        for name, metric in metrics.items():
            setattr(self, name, metric)

    def training_step(self, batch, batch_idx):
        if self._train is not None:
            self._train(self, batch, batch_idx)
        return self.weight * batch.float().mean()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.seen.setdefault(dataloader_idx, []).append(batch.tolist())
        if not (hasattr(self.trainer.strategy, "evaluation") and self.trainer.strategy.evaluation.batch.is_repeat):
            self.counted.setdefault(dataloader_idx, []).append(batch.tolist())
        if self._step is not None:
            self._step(self, batch, batch_idx)
        return batch

    test_step = predict_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class Recorder(pl.loggers.Logger):
    name, version = "recorder", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append({**metrics, "step": step})

    def log_hyperparams(self, params):
        pass

    def column(self, name):
        return [row[name] for row in self.rows if name in row]


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def plain_trainer(**options):
    """A quiet Trainer in this process."""
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return pl.Trainer(accelerator="cpu", devices=1, num_sanity_val_steps=0, **{**quiet, **options})


def numbers(count, batch_size=4, **options):
    return DataLoader(range(count), batch_size=batch_size, **options)


def floats(metrics):
    return {name: float(value) for name, value in metrics.items()}


def line_of(function, text):
    """``file.py:LINE`` of the one line in ``function`` that holds ``text``."""
    lines, first = inspect.getsourcelines(function)
    (offset,) = [offset for offset, line in enumerate(lines) if text in line]
    return f"{inspect.getsourcefile(function).rpartition('/')[2]}:{first + offset}"

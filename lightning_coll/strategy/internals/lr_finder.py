"""Lets Lightning's learning-rate finder see the loss of the global batch, and not rank 0's alone."""

from collections.abc import Callable
from statistics import fmean
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.tuner.lr_finder import _LRCallback

from lightning_coll.comm.control import ControlChannel
from lightning_coll.strategy.patches import Patches


def share_loss_with_finder(trainer: Trainer, patches: Patches, control: ControlChannel) -> None:
    """Call this as training starts. The finder trains with its own list of callbacks."""

    def with_mean_loss(hook: Callable[..., None], trainer: Trainer, module: Any, output: Any, *args: Any) -> None:
        losses = control.gather("learning-rate finder", output["loss"].item() if output else None)
        known = [loss for loss in losses if loss is not None]
        hook(trainer, module, {"loss": torch.tensor(fmean(known), dtype=torch.float64)} if known else {}, *args)

    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, _LRCallback):
            patches.wrap(callback, "on_train_batch_end", with_mean_loss)

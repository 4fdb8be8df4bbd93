"""Lets ``training_step`` return None on some ranks."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_coll.strategy.patches import Patches


class IdleRank:
    """An idle rank back-propagates a loss that depends on nothing, so it joins the exchange and runs the same hooks."""

    def __init__(self, trainer: Trainer, patches: Patches, any_gradient: Callable[[], bool]) -> None:
        self._automatic = lambda: trainer.lightning_module.automatic_optimization
        self._any_gradient = any_gradient
        self._idle = False
        patches.wrap(trainer.fit_loop.epoch_loop.automatic_optimization, "run", self._run_batch)
        patches.wrap(trainer.precision_plugin, "post_backward", self._post_backward)

    def stand_in(self, output: Any, device: torch.device) -> Any:
        self._idle = output is None and self._automatic()
        return torch.zeros((), device=device, requires_grad=True) if self._idle else output

    def all_are_idle(self) -> bool:
        """Once the gradients are averaged: whether there are none, as when one process returns None."""
        return self._idle and not self._any_gradient()

    def _run_batch(self, run: Callable[..., Any], *args: Any) -> Any:
        output = run(*args)
        return {} if self._idle else output

    def _post_backward(self, run_hooks: Callable[..., Tensor], loss: Tensor, *args: Any) -> Tensor:
        return loss.detach() if self.all_are_idle() else run_hooks(loss, *args)

"""The one case in which gradients outlive their step, so that a checkpoint must hold them.

``StochasticWeightAveraging`` adds an epoch without backward passes, to measure BatchNorm's statistics. Lightning ends
it with an optimizer step all the same, on whatever the last real step has left in ``.grad``.
"""

from collections.abc import Mapping

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging
from torch import Tensor

from lightning_coll.engines.resume.position import AFTER, Position
from lightning_coll.strategy.parallel.adapter import ParallelAdapter


def gradients_to_save(trainer: Trainer, at: Position) -> dict[str, Tensor]:
    module, has_stepped = trainer.lightning_module, at.last or at.stage == AFTER
    if not any(
        isinstance(swa, StochasticWeightAveraging)
        and at.epoch + has_stepped == swa.swa_end + 1 == (trainer.max_epochs or 0) - 1
        for swa in trainer.callbacks  # type: ignore[attr-defined]
    ):
        return {}
    return {name: p.grad.detach().cpu() for name, p in module.named_parameters() if p.grad is not None}


def set_gradients(parallel: ParallelAdapter, saved: Mapping[str, Tensor]) -> None:
    core = parallel.core

    def assign() -> None:
        for name, param in core.module.named_parameters():
            if name in saved:
                param.grad = param.new_empty_strided(param.shape, param.stride(), dtype=param.grad_dtype).copy_(
                    saved[name]
                )

    if saved and core.bucketed and core.has_sharded_gradients:
        assign()
        core.bucketed.reducer.settle()  # the shards come to exist only in an exchange, whose average may round
    assign()

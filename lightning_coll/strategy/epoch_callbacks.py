"""Lightning's callbacks that set things up in ``on_train_epoch_start``, which a resumed run may have behind it."""

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler, StochasticWeightAveraging

from lightning_coll.engines.data.position import WITHIN, Position


def bring_up_to(trainer: Trainer, at: Position) -> None:
    """Do what they had done by ``at`` and no checkpoint holds."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, GradientAccumulationScheduler) and at.stage == WITHIN:
            trainer.accumulate_grad_batches = callback.get_accumulate_grad_batches(at.epoch)
        elif isinstance(callback, StochasticWeightAveraging) and _has_begun(callback, at):
            rates = [(group, group["lr"]) for optimizer in trainer.optimizers for group in optimizer.param_groups]
            callback.on_train_epoch_start(trainer, trainer.lightning_module)  # it averages no epoch twice
            for group, rate in rates:  # making its scheduler again has taken a step
                group["lr"] = rate


def _has_begun(swa: StochasticWeightAveraging, at: Position) -> bool:
    if at.epoch > swa.swa_end:  # the extra epoch, in which it measures BatchNorm statistics within one window
        return at.stage == WITHIN and at.done == 0
    return at.epoch >= swa.swa_start + (at.stage != WITHIN)

"""A moving average of the weights, of which each rank keeps 1/W."""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor
from typing_extensions import override

from lightning_coll.engines.averaging.sharded_average import ShardedAverage
from lightning_coll.engines.parallel.data_parallel import DataParallel
from lightning_coll.errors import ConfigError
from lightning_coll.process import readers
from lightning_coll.process.logs import get_logger
from lightning_coll.process.readers import read_argument
from lightning_coll.strategy.coll_strategy import CollStrategy

log = get_logger(__name__)


class ShardedEMA(Callback):
    """Lightning's ``EMAWeightAveraging``, with its arguments and its checkpoints, in 1/W of the memory.

    Validation runs on the average, a checkpoint's ``state_dict`` holds it, and the module gets it when training ends.
    It has at least 32 bits, and follows the float32 masters if there are any.

    Args:
        device: Where a rank keeps its share. By default beside the weights; ``"cpu"`` makes each update wait for a GPU.
        use_buffers: ``False`` copies buffers, such as BatchNorm's statistics, instead of averaging them.
        decay: The weight of the old average in each update.
        update_every_n_steps: Optimizer steps between updates. 0 makes none after steps.
        update_starting_at_step: The first step, counted from 0, that an update may follow.
        update_starting_at_epoch: From this epoch on, also update at the end of each epoch.
    """

    def __init__(
        self,
        *,
        device: torch.device | str | int | None = None,
        use_buffers: bool = True,
        decay: float = 0.999,
        update_every_n_steps: int = 1,
        update_starting_at_step: int | None = None,
        update_starting_at_epoch: int | None = None,
    ) -> None:
        index, start = readers.index, readers.optional(readers.index)
        self.device: torch.device | None = read_argument(self, "device", device, readers.optional(_device))
        self.use_buffers: bool = read_argument(self, "use_buffers", use_buffers, readers.flag)
        self.decay: float = read_argument(self, "decay", decay, _fraction)
        self.update_every_n_steps: int = read_argument(self, "update_every_n_steps", update_every_n_steps, index)
        self.update_starting_at_step = read_argument(self, "update_starting_at_step", update_starting_at_step, start)
        self.update_starting_at_epoch = read_argument(self, "update_starting_at_epoch", update_starting_at_epoch, start)
        self._average: ShardedAverage | None = None
        self._latest_step, self._latest_epoch = 0, -1
        self._is_shared = self._has_ended = False

    def should_update(self, step_idx: int | None = None, epoch_idx: int | None = None) -> bool:
        """Asked after each step and each epoch, with its index. An override must answer alike on all ranks."""
        if step_idx is not None:
            every = self.update_every_n_steps
            return every > 0 and step_idx % every == 0 and step_idx >= (self.update_starting_at_step or 0)
        first = self.update_starting_at_epoch
        return epoch_idx is not None and first is not None and epoch_idx >= first

    @property
    def holds_shards(self) -> bool:
        """Whether a whole checkpoint needs every rank. Once training has ended, each has the average in its module."""
        return self._average is not None and self._is_shared and not self._has_ended

    @property
    def is_swapped(self) -> bool:
        """Whether the module holds the average, so that a save must rebuild the trained weights."""
        return self._average is not None and self._average.is_swapped

    def averaged_buffers(self) -> dict[str, Tensor]:
        """For the strategy, which treats them as it does the module's own."""
        return self._average.buffers() if self._average is not None else {}

    # Training

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._average is not None and (stage == TrainerFn.FITTING or self._average.module is not pl_module):
            self._average = None
        if stage != TrainerFn.FITTING:
            return
        strategy = trainer.strategy
        if not isinstance(strategy, CollStrategy) and trainer.world_size > 1:
            raise ConfigError(
                f"ShardedEMA cannot shard under {type(strategy).__name__}. Use strategy='ddp_coll', or Lightning's "
                "EMAWeightAveraging."
            )
        if isinstance(strategy, CollStrategy) and strategy.options.grad_sync == "local_sgd":
            raise ConfigError(
                "ShardedEMA needs the same weights on every rank, and under grad_sync='local_sgd' they differ. Use "
                "Lightning's EMAWeightAveraging, or another mode."
            )
        self._is_shared, self._has_ended = trainer.world_size > 1, False
        # The last fit may have been another Trainer's.
        self._latest_step = min(self._latest_step, trainer.global_step)
        self._latest_epoch = min(self._latest_epoch, trainer.current_epoch - 1)

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._average is None:  # the ranks' weights are equal by now
            self._start(trainer, pl_module)

    def _start(self, trainer: Trainer, module: LightningModule, count: int = 0, saved: Any = None) -> None:
        average = ShardedAverage(module, trainer.global_rank, trainer.world_size, self.use_buffers, self.device)
        average.restart(_core(trainer), count, saved)
        self._average = average

    @override
    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._update_after_step(trainer)

    def _update_after_step(self, trainer: Trainer) -> None:
        if trainer.global_step > self._latest_step and self.should_update(step_idx=trainer.global_step - 1):
            assert self._average is not None
            self._average.update(_core(trainer), self.decay)
            self._latest_step = trainer.global_step

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.current_epoch > self._latest_epoch and self.should_update(epoch_idx=trainer.current_epoch):
            assert self._average is not None
            self._average.update(_core(trainer), self.decay)
            self._latest_epoch = trainer.current_epoch

    @override
    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._average is not None and not self._has_ended:
            self._average.swap_in(_core(trainer))

    @override
    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._average is not None and self._average.is_swapped:
            self._average.swap_out()

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self._average is not None
        if not self._average.count and trainer.global_step and trainer.is_global_zero:
            log.warning("ShardedEMA was never updated, so the module gets its first weights back. Start it earlier.")
        self._average.finish(_core(trainer))
        self._has_ended = True

    # Checkpoints

    @property
    @override
    def state_key(self) -> str:
        return "EMAWeightAveraging"  # so that each resumes the other's file

    @override
    def state_dict(self) -> dict[str, Any]:
        return {"latest_update_step": self._latest_step}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._latest_step = state_dict["latest_update_step"]

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        average, strategy = self._average, trainer.strategy
        if average is None:
            return
        trained = checkpoint["state_dict"]
        if self._is_shared and isinstance(strategy, CollStrategy) and strategy.context.cut_off:
            if not self._has_ended:
                return _warn_of_loss(trainer, "its other shards cannot be reached", average.is_swapped)
            averaged = dict(trained)
        else:
            is_whole, is_swapped = self._agree(trainer, average)
            if is_swapped:  # as after an exception in validation
                trained = checkpoint["state_dict"] = average.trained_state()
            if not is_whole:
                return _warn_of_loss(trainer, "an update of it was interrupted", False)
            averaged = average.averaged_state()
        checkpoint["callbacks"][self.state_key] = self.state_dict()
        checkpoint["state_dict"], checkpoint["current_model_state"] = averaged, trained
        checkpoint["averaging_state"] = {"n_averaged": torch.tensor(average.count)}

    def _agree(self, trainer: Trainer, average: ShardedAverage) -> tuple[bool, bool]:
        """Whether the shards belong together, and whether any rank's module is swapped. An exception may part them."""

        def extremes() -> list[int]:
            own = [average.count, -average.count, average.moves, -average.moves, average.is_torn, average.is_swapped]
            if not (self._is_shared and isinstance(trainer.strategy, CollStrategy)):
                return own
            return trainer.strategy.context.control.all_max("ShardedEMA's save", own)

        most, least, most_moves, least_moves, torn, swapped = extremes()
        if most != -least and most_moves == -least_moves and not torn:
            if average.count < most:  # this rank has finished the step, and left before its hook
                self._update_after_step(trainer)
            most, least, most_moves, least_moves, torn, swapped = extremes()
        return most == -least and most_moves == -least_moves and not torn, bool(swapped)

    @override
    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """The module has loaded ``state_dict``, which is the average. Only ``fit`` wants the trained weights."""
        if trainer.state.fn != TrainerFn.FITTING:
            self._average = None
        elif "current_model_state" in checkpoint and "averaging_state" in checkpoint:
            self._start(trainer, pl_module, int(checkpoint["averaging_state"]["n_averaged"]), checkpoint["state_dict"])
            pl_module.load_state_dict(checkpoint["current_model_state"], strict=pl_module.strict_loading)
        else:
            if checkpoint.get("global_step") and trainer.is_global_zero:
                log.warning("The checkpoint has no moving average, so ShardedEMA starts anew from its weights.")
            self._start(trainer, pl_module, saved=checkpoint["state_dict"])


def _core(trainer: Trainer) -> DataParallel | None:
    return trainer.strategy.parallel.core if isinstance(trainer.strategy, CollStrategy) else None


def _warn_of_loss(trainer: Trainer, cause: str, is_swapped: bool) -> None:
    if trainer.is_global_zero:
        weights = " It holds the weights that were being validated, not the trained ones." if is_swapped else ""
        log.warning("This checkpoint lacks ShardedEMA's state: %s.%s", cause, weights)


def _fraction(value: Any) -> float:
    try:
        if (number := readers.number(float, 0)(value)) <= 1:
            return number
    except readers.Expected:
        pass
    raise readers.Expected("a number from 0 to 1.")


def _device(value: Any) -> torch.device:
    try:
        return torch.device(value)
    except (RuntimeError, TypeError):
        raise readers.Expected("a device, such as 'cpu'.") from None

"""What ``lightning-coll`` says from inside the ranks, where it also works under spawn."""

import logging
import warnings
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import rank_zero
from typing_extensions import override

from lightning_coll.process.logs import get_logger
from lightning_coll.strategy.coll_strategy import CollStrategy

log = get_logger(__name__)


class Report(Callback):
    """Logs the state's digest, and sees that the last step is saved."""

    def __init__(self, digest_every_n_steps: int | None, resumes: bool) -> None:
        self._interval, self._resumes = digest_every_n_steps, resumes
        self._step = 0
        self._saved_at = 0
        self.validated_at: int | None = None
        """The step of the latest validation."""
        self.is_setting_up = True
        """Whether fit is still making optimizers and loaders, where a bad value is the likely cause of an error."""
        _hush_lightning(resumes)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _hush_lightning(self._resumes)  # a spawned rank inherits no filters

    @override
    def on_validation_batch_start(self, *_: Any, **__: Any) -> None:
        self.is_setting_up = False

    @override
    def on_sanity_check_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.is_setting_up = True

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._saved_at = trainer.global_step

    @override
    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._saved_at = checkpoint["global_step"]

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step, self.is_setting_up = trainer.global_step, False

    @override
    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        before, self._step = self._step, trainer.global_step  # with several optimizers the count jumps
        if self._interval and self._step // self._interval > before // self._interval and (digest := _digest(trainer)):
            log.info("Digest at step %d: %s", self._step, digest)

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self.validated_at = trainer.global_step

    @override
    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        saver = trainer.checkpoint_callback
        # One that saves at intervals leaves out the steps since the last of them.
        is_unsaved = self._saved_at != trainer.global_step and not trainer.fast_dev_run  # type: ignore[attr-defined]
        if is_unsaved and isinstance(saver, ModelCheckpoint) and saver.save_last:
            path = saver.format_checkpoint_name({}, f"step={trainer.global_step}")
            trainer.save_checkpoint(path, saver.save_weights_only)
        if (digest := _digest(trainer)) and trainer.is_global_zero:
            print(f"State digest: {digest} (step {trainer.global_step})", flush=True)


def _hush_lightning(resumes: bool) -> None:
    """Messages that no user of this command can act on."""
    if resumes:  # whether or not the run folder has a checkpoint, that is as it should be
        warnings.filterwarnings("ignore", r".*ckpt_path=.last.*no last checkpoint")
        warnings.filterwarnings("ignore", r"Checkpoint directory .* exists and is not empty")
    warnings.filterwarnings("ignore", r".*isinstance\(treespec, LeafSpec\)")  # Lightning's own call into torch
    logging.getLogger(rank_zero.__name__).addFilter(_is_no_advertisement)


def _is_no_advertisement(record: logging.LogRecord) -> bool:
    return "Tip: For seamless cloud" not in str(record.msg)


def _digest(trainer: Trainer) -> str | None:
    return trainer.strategy.state_digest() if isinstance(trainer.strategy, CollStrategy) else None

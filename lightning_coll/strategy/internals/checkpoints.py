"""The private side of ``ModelCheckpoint`` and of the Trainer's checkpoint connector."""

import glob
import os
from collections.abc import Callable
from typing import Any
from weakref import proxy

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch import Tensor
from typing_extensions import override

from lightning_coll.engines.checkpoints.newest import list_files
from lightning_coll.strategy.patches import Patches


def wrap_resume(trainer: Trainer, patches: Patches, choose: Callable[[Any, bool | None], Any]) -> None:
    """Have ``choose(path, weights_only)`` replace the path, possibly ``None``, that each rank has picked alone."""

    def resume_start(original: Callable[..., None], checkpoint_path: Any = None, weights_only: Any = None) -> None:
        original(choose(checkpoint_path, weights_only), weights_only=weights_only)

    patches.wrap(trainer._checkpoint_connector, "resume_start", resume_start)


def route_links(callback: ModelCheckpoint, patches: Patches, link: Callable[[str, str], None]) -> None:
    """Make the ``last`` link with ``link(path, target)``. Lightning's own removes the old link first."""
    if type(callback)._link_checkpoint is ModelCheckpoint._link_checkpoint:
        patches.set(callback, "_link_checkpoint", lambda trainer, target, path: link(path, target))


def skip_last_if(callback: ModelCheckpoint, patches: Patches, skip: Callable[[], bool]) -> None:
    patches.wrap(callback, "_save_last_checkpoint", lambda save, *args: None if skip() else save(*args))


def last_files(callback: ModelCheckpoint, trainer: Trainer) -> set[str]:
    """The files that ``callback`` offers for ``ckpt_path="last"``."""
    if isinstance(callback, CheckpointBase):
        return callback._all_files(trainer)
    return callback._find_last_checkpoints(trainer)


def take_request_for_last(trainer: Trainer) -> bool:
    """Whether this run was given ``ckpt_path="last"``. Lightning resolves that before the strategy sees it."""
    callbacks = _savers(trainer)
    asked = any(callback._asked_for_last for callback in callbacks)
    for callback in callbacks:
        callback._resumed_last, callback._asked_for_last = asked, False
    return asked


def stop_saver(trainer: Trainer) -> "CheckpointBase | None":
    """The one ``RankZeroCheckpoint`` that saves on a stop."""
    callbacks = [] if trainer.fast_dev_run else _savers(trainer)  # type: ignore[attr-defined]
    return min(callbacks, key=lambda one: (one.save_weights_only, not one.save_last), default=None)


def save_for_stop(callback: "CheckpointBase", trainer: Trainer) -> str | None:
    """Save all that a resume needs as the ``last`` file. Return its path, unless the weights were refused."""
    if not callback._may_save(trainer):
        return None
    settings = callback.save_last, callback.save_weights_only
    callback.save_last, callback.save_weights_only = True, False
    try:
        ModelCheckpoint._save_last_checkpoint(callback, trainer, callback._monitor_candidates(trainer))
    finally:
        callback.save_last, callback.save_weights_only = settings
    return callback.last_model_path


def resumes_from_last(callback: "CheckpointBase") -> bool:
    """Whether this run was given ``ckpt_path="last"``, as the same script will be when it runs again."""
    return callback._resumed_last


def _savers(trainer: Trainer) -> list["CheckpointBase"]:
    return [callback for callback in trainer.checkpoint_callbacks if isinstance(callback, CheckpointBase)]


class CheckpointBase(ModelCheckpoint):
    """Sends ``ModelCheckpoint``'s file work through three methods of our own, and widens its idea of "last"."""

    _asked_for_last = False
    _resumed_last = False
    _earlier_versions: str | None = None

    def _may_save(self, trainer: Trainer) -> bool:
        """Called on all ranks before any bookkeeping for a save."""
        raise NotImplementedError

    def _write(self, trainer: Trainer, path: str, notify_loggers: Callable[[], None]) -> None:
        raise NotImplementedError

    def _remove(self, trainer: Trainer, path: str) -> None:
        raise NotImplementedError

    @property
    @override
    def _legacy_state_key(self) -> Any:
        """Lightning's fallback when loading: take over the best files of the ``ModelCheckpoint`` that this replaced."""
        return ModelCheckpoint.__qualname__ + self.state_key.removeprefix(type(self).__qualname__)

    @override
    def _save_topk_checkpoint(self, trainer: Trainer, monitor_candidates: dict[str, Tensor]) -> None:
        if self.save_top_k != 0 and self._may_save(trainer):
            super()._save_topk_checkpoint(trainer, monitor_candidates)

    @override
    def _save_last_checkpoint(self, trainer: Trainer, monitor_candidates: dict[str, Tensor]) -> None:
        if self.save_last and self._may_save(trainer):
            super()._save_last_checkpoint(trainer, monitor_candidates)

    @override
    def _should_save_on_exception(self, trainer: Trainer) -> bool:
        return super()._should_save_on_exception(trainer) and self._may_save(trainer)

    @override
    def _save_checkpoint(self, trainer: Trainer, filepath: str) -> None:
        def notify_loggers() -> None:
            for logger in trainer.loggers if trainer.is_global_zero else ():
                logger.after_save_checkpoint(proxy(self))

        self._write(trainer, filepath, notify_loggers)
        self._last_global_step_saved = trainer.global_step
        self._last_checkpoint_saved = filepath

    @override
    def _remove_checkpoint(self, trainer: Trainer, filepath: str) -> None:
        self._remove(trainer, filepath)

    @override
    def _should_remove_checkpoint(self, trainer: Trainer, previous: str, current: str) -> bool:
        # Lightning keeps the file that a run resumed from. With "last", each restart would leave one more behind.
        is_own = (
            self._resumed_last and previous != current and previous.startswith(os.path.join(self.dirpath or "", ""))
        )
        return is_own or super()._should_remove_checkpoint(trainer, previous, current)

    @override
    def _find_last_checkpoints(self, trainer: Trainer) -> set[str]:
        self._asked_for_last = True
        logger = trainer.logger
        # A logger that numbers its own runs gives each restart a new, empty folder.
        if self.dirpath is None and isinstance(logger, CSVLogger | TensorBoardLogger) and logger._version is None:
            self._earlier_versions = os.path.join(logger.save_dir or trainer.default_root_dir, logger.name)
        return self._all_files(trainer)

    def _all_files(self, trainer: Trainer) -> set[str]:
        folders = [str(self._ModelCheckpoint__resolve_ckpt_dir(trainer))]  # type: ignore[attr-defined]
        if self._earlier_versions is not None:
            folders += glob.glob(os.path.join(glob.escape(self._earlier_versions), "version_*", "checkpoints"))
        name = self._format_checkpoint_name(self.filename, {}, auto_insert_metric_name=self.auto_insert_metric_name)
        depth = 1 + name.count("/")
        return {path for folder in folders for path in list_files(folder, self.FILE_EXTENSION, depth)}

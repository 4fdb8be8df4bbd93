"""``ModelCheckpoint`` that writes in the background and saves when the job is stopped."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import proxy

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from typing_extensions import override

from lightning_coll.engines.checkpoints.folders import list_files
from lightning_coll.engines.checkpoints.storage import exists, is_within
from lightning_coll.engines.checkpoints.weights import find_non_finite
from lightning_coll.process.logs import get_logger
from lightning_coll.process.readers import flag, number, optional, read_argument
from lightning_coll.strategy.coll_strategy import CollStrategy
from lightning_coll.strategy.lightning_subclasses import CheckpointBase, read_logger_version

log = get_logger(__name__)


@dataclass
class _HookSaves:
    """What one hook saves. Training stands still meanwhile, so one check and one snapshot serve all its files."""

    approved: bool | None = None
    has_snapshot: bool = False
    removals: list[str] = field(default_factory=list)


class RankZeroCheckpoint(CheckpointBase):
    """A :class:`~lightning.pytorch.callbacks.ModelCheckpoint`, with its arguments, that does not lose a run.

    Training waits only for a copy in host memory. Weights that are not finite are never saved. SIGTERM, Ctrl-C and
    Slurm's requeue signal save ``last.ckpt``, and so do the other ranks when one fails. ``ckpt_path="last"`` takes
    this run's newest whole checkpoint.

    Args:
        background: ``False`` makes training wait until each file is on disk.
        rescue_timeout_s: How long the ranks that are left after a failure may take to save the last finished step.
            ``None`` saves nothing then.
    """

    def __init__(
        self, *args: Any, background: bool = True, rescue_timeout_s: float | None = 300.0, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.background = read_argument(self, "background", background, flag)
        limit = optional(number(float, 0, exclusive=True))
        self.rescue_timeout_s = read_argument(self, "rescue_timeout_s", rescue_timeout_s, limit)
        self._saves: _HookSaves | None = None
        self._held_uploads: list[Callable[[], None]] | None = None
        self._non_finite_by_design: set[tuple[str, str]] = set()

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._note_logger_version(trainer)
        super().setup(trainer, pl_module, stage)
        if not isinstance(trainer.strategy, CollStrategy) and trainer.is_global_zero:
            log.warning(
                "Without CollStrategy, RankZeroCheckpoint does not write in the background, verify files or save on a "
                'stop. Pass strategy="ddp_coll" to the Trainer.'
            )

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if self.save_last is None and self.last_model_path and not self.save_weights_only:
            self.save_last = True  # a stop left last.ckpt, which must not go stale

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        can_go_stale = self.monitor is not None and self.save_last is None and not self.save_weights_only
        if can_go_stale and self.resumed_last and not any(map(_keeps_newest, trainer.checkpoint_callbacks)):
            self.save_last = True  # or the restart would lose all training since the best file
        parameters = dict(pl_module.named_parameters())
        found = find_non_finite(pl_module)  # such as the forbidden transitions of a CRF
        self._non_finite_by_design = {(name, kind) for name, kind in found if kind != "NaN" or name not in parameters}

    @override
    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self._run_hook(super().on_train_batch_end, trainer, *args, **kwargs)

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._run_hook(super().on_validation_end, trainer, pl_module)

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._run_hook(super().on_train_epoch_end, trainer, pl_module)

    def _run_hook(self, hook: Callable[..., None], trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        """Saves outside these hooks, at the end of training or on an exception or a stop, are synchronous."""
        if not isinstance(trainer.strategy, CollStrategy):
            return hook(trainer, *args, **kwargs)
        self._saves = _HookSaves()
        try:
            with trainer.strategy.checkpoints.one_snapshot(self.background):
                hook(trainer, *args, **kwargs)
            for path in self._saves.removals:  # last, so that the link never dangles
                trainer.strategy.remove_checkpoint(path)
        finally:
            self._saves = None

    # Saving and removing

    @override
    def may_save(self, trainer: Trainer) -> bool:
        current = self._saves or _HookSaves()
        if current.approved is None:
            if isinstance(trainer.strategy, CollStrategy):
                trainer.strategy.checkpoints.flush()  # the choice of names, and the loggers, go by what is on disk
                trainer.strategy.parallel.finish_weights()
            current.approved = self._weights_are_finite(trainer)
        return current.approved

    def _weights_are_finite(self, trainer: Trainer) -> bool:
        found = find_non_finite(trainer.lightning_module) - self._non_finite_by_design
        if trainer.strategy.reduce_boolean_decision(not found):
            return True
        if trainer.is_global_zero:
            cause = "{} holds {}".format(*min(found)) if found else "another rank's weights are not finite"
            log.warning("Not saving step %d: %s. Earlier checkpoints are kept.", trainer.global_step, cause)
        return False

    @override
    def save_file(self, trainer: Trainer, path: str) -> None:
        def upload() -> None:
            for logger in trainer.loggers if trainer.is_global_zero else ():
                logger.after_save_checkpoint(proxy(self))

        strategy, current = trainer.strategy, self._saves or _HookSaves()
        if current.has_snapshot and isinstance(strategy, CollStrategy):
            strategy.checkpoints.save_again(path, {self.state_key: self.state_dict()})
        else:
            trainer.save_checkpoint(path, self.save_weights_only)
        current.has_snapshot = True
        if self._held_uploads is not None:
            self._held_uploads.append(upload)
        elif isinstance(strategy, CollStrategy):
            strategy.checkpoints.after_commit(upload)
        else:
            upload()

    @override
    def save_for_stop(self, trainer: Trainer, uploads: list[Callable[[], None]]) -> str | None:
        if not self.may_save(trainer):
            return None
        settings = self.save_last, self.save_weights_only, None
        self.save_last, self.save_weights_only, self._held_uploads = True, False, uploads
        try:
            self.save_last_file(trainer)
        finally:
            self.save_last, self.save_weights_only, self._held_uploads = settings
        return self.last_model_path

    def save_rescue(self, trainer: Trainer) -> str | None:
        """As ``save_for_stop``, but it reads no monitor and tells no logger: the failed step may have touched both."""
        if not self._weights_are_finite(trainer):
            return None
        counts = {"epoch": torch.tensor(trainer.current_epoch), "step": torch.tensor(trainer.global_step)}
        for version in (None, *range(self.STARTING_VERSION, 10_000)):
            path = self.format_checkpoint_name(counts, self.CHECKPOINT_NAME_LAST, ver=version)
            if path == self.last_model_path or not exists(path):
                break
        earlier, self.last_model_path = self.last_model_path, path  # it is part of the state
        try:
            trainer.save_checkpoint(path, weights_only=False)
        except BaseException:
            self.last_model_path = earlier
            raise
        return path

    @override
    def may_remove(self, previous: str, current: str, stock_answer: bool) -> bool:
        if not is_within(previous, str(self.dirpath)):  # an earlier start's, which Lightning spares only on a disk
            return False
        # Lightning keeps the file that a run resumed from. With "last", each restart would leave one more behind.
        return stock_answer or (self.resumed_last and previous != current)

    @override
    def remove_file(self, trainer: Trainer, path: str) -> None:
        if self._saves is None:
            trainer.strategy.remove_checkpoint(path)
        else:
            self._saves.removals.append(path)

    # Finding the last file

    @override
    def find_last(self, trainer: Trainer) -> set[str]:
        self.asked_for_last = True
        self._note_logger_version(trainer)
        if isinstance(trainer.strategy, CollStrategy):
            return {os.curdir}  # rank 0 looks later; any path that exists keeps Lightning from saying there is none
        return set(self.files_in(self.resolve_dirpath(trainer)))

    @override
    def files_in(self, folder: str) -> list[str]:
        name = ModelCheckpoint.format_checkpoint_name(self, {}).removeprefix(os.path.join(self.dirpath or "", ""))
        return list_files(folder, self.FILE_EXTENSION, depth=1 + name.count("/"))

    def _note_logger_version(self, trainer: Trainer) -> None:
        """Before the folder is resolved, which makes the logger choose a version."""
        if self.dirpath is None and self.logger_version is None:
            self.logger_version = read_logger_version(trainer)


def _keeps_newest(callback: object) -> bool:
    if not isinstance(callback, RankZeroCheckpoint) or callback.save_weights_only:
        return False
    return (
        bool(callback.save_last) or callback.save_top_k == -1 or (callback.monitor is None and callback.save_top_k > 0)
    )

"""``ModelCheckpoint`` that writes in the background and saves when the job is stopped."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from typing_extensions import override

from lightning_coll.callbacks.arguments import read_argument
from lightning_coll.engines.checkpoints.weights import find_non_finite
from lightning_coll.local.logs import get_logger
from lightning_coll.strategy.coll_strategy import CollStrategy
from lightning_coll.strategy.internals.checkpoints import CheckpointBase
from lightning_coll.strategy.readers import flag

log = get_logger(__name__)


@dataclass
class _Round:
    """What one hook saves. Training stands still meanwhile, so one check and one snapshot serve all its files."""

    approved: bool | None = None
    has_snapshot: bool = False
    removals: list[str] = field(default_factory=list)


class RankZeroCheckpoint(CheckpointBase):
    """A :class:`~lightning.pytorch.callbacks.ModelCheckpoint`, with its arguments, that does not lose a run.

    Training waits only for a copy in host memory. Weights that are not finite are never saved. SIGTERM, Ctrl-C and
    Slurm's requeue signal save ``last.ckpt``. ``ckpt_path="last"`` takes the newest whole checkpoint in the folder.

    Args:
        background: ``False`` makes training wait until each file is on disk.
    """

    def __init__(self, *args: Any, background: bool = True, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.background = read_argument(self, "background", background, flag)
        self._round: _Round | None = None
        self._non_finite_by_design: set[tuple[str, str]] = set()

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if not isinstance(trainer.strategy, CollStrategy) and trainer.is_global_zero:
            log.warning(
                "Without CollStrategy, RankZeroCheckpoint does not write in the background, verify files or save on a "
                'stop. Pass strategy="coll" to the Trainer.'
            )

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if self.save_last is None and self.last_model_path and not self.save_weights_only:
            self.save_last = True  # a stop left last.ckpt, which must not go stale

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        parameters = dict(pl_module.named_parameters())
        found = find_non_finite(pl_module)  # such as the forbidden transitions of a CRF
        self._non_finite_by_design = {(name, kind) for name, kind in found if kind != "NaN" or name not in parameters}

    @override
    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self._in_round(super().on_train_batch_end, trainer, *args, **kwargs)

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._in_round(super().on_validation_end, trainer, pl_module)

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._in_round(super().on_train_epoch_end, trainer, pl_module)

    def _in_round(self, hook: Callable[..., None], trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        """Saves outside a round, at the end of training or on an exception or a stop, are synchronous."""
        if not isinstance(trainer.strategy, CollStrategy):
            return hook(trainer, *args, **kwargs)
        files = trainer.strategy.files
        files.poll()
        self._round = _Round()
        try:
            with files.one_moment(self.background):
                hook(trainer, *args, **kwargs)
            for path in self._round.removals:  # last, so that the link never dangles
                trainer.strategy.remove_checkpoint(path)
        finally:
            self._round = None

    @override
    def _may_save(self, trainer: Trainer) -> bool:
        current = self._round or _Round()
        if current.approved is None:
            if isinstance(trainer.strategy, CollStrategy):
                trainer.strategy.files.flush()  # the choice of names, and the loggers, go by what is on disk
                trainer.strategy.gradients.finish_weights()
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
    def _write(self, trainer: Trainer, path: str, notify_loggers: Callable[[], None]) -> None:
        strategy, current = trainer.strategy, self._round or _Round()
        if current.has_snapshot and isinstance(strategy, CollStrategy):
            strategy.files.save_again(path, {self.state_key: self.state_dict()})
        else:
            trainer.save_checkpoint(path, self.save_weights_only)
        current.has_snapshot = True
        if isinstance(strategy, CollStrategy):
            strategy.files.after_commit(notify_loggers)
        else:
            notify_loggers()

    @override
    def _remove(self, trainer: Trainer, path: str) -> None:
        if self._round is None:
            trainer.strategy.remove_checkpoint(path)
        else:
            self._round.removals.append(path)

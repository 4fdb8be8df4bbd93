"""One run folder for all ranks of a Hydra job, and plain hyperparameters in its checkpoints."""

from typing import TYPE_CHECKING, Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import setup_globals
from lightning.fabric.utilities.data import AttributeDict
from lightning.pytorch import LightningDataModule, LightningModule
from omegaconf import DictConfig
from typing_extensions import override

from lightning_coll.engines.hydra_jobs.clock import Clock
from lightning_coll.engines.hydra_jobs.containers import dotted, without_omegaconf
from lightning_coll.engines.hydra_jobs.job import Job
from lightning_coll.engines.hydra_jobs.one_run import started_from_outside
from lightning_coll.strategy.internals.hydra_job import running_job, spare_this_process, steer_children
from lightning_coll.strategy.parts.part import Part

if TYPE_CHECKING:
    from lightning_coll.strategy.coll_strategy import CollStrategy


class HydraRun(Part):
    """One run folder for all ranks of a Hydra job, and plain hyperparameters in its checkpoints."""

    def __init__(self, strategy: "CollStrategy") -> None:
        super().__init__(strategy)
        self._for_spawned: tuple[DictConfig, Clock] | None = None
        _job()  # stop its clock as early as we can

    @property
    def runs_a_sweep(self) -> bool:
        """Whether this process has further jobs to run, each with new ranks, so that it should outlive a failure."""
        job = _job()
        return job is not None and job.in_sweep and not started_from_outside()

    def end_local_ranks(self) -> None:
        """After a failure, end the ranks that this one started for the Hydra job."""
        if (job := _job()) is not None:
            job.kill_children()

    @override
    def configure_launcher(self) -> None:
        if (job := _job()) is None:
            return
        job.exit_timeout_s = self.options.hang_timeout_s
        steer_children(self.strategy, job.handover, job.watch)
        if self.options.start_method in ("spawn", "forkserver"):
            self._for_spawned = job.config, job.clock()

    @override
    def before_process_group(self) -> None:
        if self._for_spawned is not None and not HydraConfig.initialized():
            config, clock = self._for_spawned
            setup_globals()
            HydraConfig.instance().set_config(config)
            clock.pin()
        if (job := _job()) is not None and self.runs_a_sweep:
            spare_this_process(job.ends_by_itself)

    @override
    def after_process_group(self) -> None:
        job = _job()
        first = self.strategy.control.broadcast("Hydra's folder", (job.folder, job.clock()) if job else None)
        if job is not None and first is not None:
            job.follow(*first)

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # Not only hyperparameters: an optimizer or a scheduler keeps the lists that it was given.
        checkpoint.update(without_omegaconf(checkpoint))
        for owner in (LightningModule, LightningDataModule):
            saved = checkpoint.get(owner.CHECKPOINT_HYPER_PARAMS_KEY)
            if saved is None:
                continue
            # Lightning hands a loaded module its config as an AttributeDict, which the module may save again.
            plain = {key: dotted(item) if isinstance(item, AttributeDict) else item for key, item in saved.items()}
            checkpoint[owner.CHECKPOINT_HYPER_PARAMS_KEY] = plain
            is_one_argument = checkpoint.get(owner.CHECKPOINT_HYPER_PARAMS_NAME) not in (None, "kwargs")
            if is_one_argument or owner.CHECKPOINT_HYPER_PARAMS_TYPE in checkpoint:
                checkpoint[owner.CHECKPOINT_HYPER_PARAMS_TYPE] = AttributeDict.__name__  # any string asks for that


def _job() -> Job | None:
    running = running_job()
    return running and Job.attach(*running)

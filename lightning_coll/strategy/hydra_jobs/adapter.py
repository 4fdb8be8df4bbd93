"""One run folder for all ranks of a Hydra job, and plain hyperparameters in its checkpoints.

Hydra and OmegaConf may be absent: what needs them is imported only once the program has loaded them.
"""

import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from lightning.fabric.utilities.data import AttributeDict
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.strategies import DDPStrategy
from typing_extensions import override

from lightning_coll.engines.checkpoints.env_references import conceal_checkpoint
from lightning_coll.engines.hydra_jobs.containers import dotted
from lightning_coll.engines.hydra_jobs.environment import watch
from lightning_coll.engines.preemption import submitit
from lightning_coll.errors import ConfigError
from lightning_coll.process import env_values
from lightning_coll.strategy import lightning_names as names
from lightning_coll.strategy.adapter import Adapter
from lightning_coll.strategy.context import RunContext
from lightning_coll.strategy.patches import Patches

if TYPE_CHECKING:
    from lightning_coll.engines.hydra_jobs.job import Job, Spawned


class HydraAdapter(Adapter):
    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._for_spawned: Spawned | None = None
        _job()  # stop its clock as early as we can
        watch()

    def __getstate__(self) -> tuple[dict[str, Any], list[tuple[str, object]]]:
        return vars(self), env_values.noted()  # a spawned rank has not seen its config being read

    def __setstate__(self, state: tuple[dict[str, Any], list[tuple[str, object]]]) -> None:
        vars(self).update(state[0])
        for reference, key in state[1]:
            env_values.note(reference, key)

    def runs_a_sweep(self) -> bool:
        """Whether this process has further jobs to run, each with new ranks, so that it should outlive a failure."""
        job = _job()
        return job is not None and job.starts_ranks_anew

    def end_local_ranks(self) -> None:
        """After a failure, end the ranks that this one started for the Hydra job."""
        if (job := _job()) is not None:
            job.kill_children()

    @override
    def configure_launcher(self, ddp: DDPStrategy) -> None:
        if (job := _job()) is None:
            return
        job.exit_timeout_s = self.options.hang_timeout_s
        if isinstance(ddp.launcher, names.ScriptLauncher):
            # Never undone. Unlike a plain attribute, a patch keeps the job out of a pickled Trainer.
            Patches().wrap(ddp.launcher, names.start_children.name, partial(_start_children, job, ddp.launcher))
        if self.options.start_method in ("spawn", "forkserver"):
            self._for_spawned = job.for_spawned()

    @override
    def before_process_group(self) -> None:
        if self._for_spawned is not None:
            self._for_spawned.enter()
        if (job := _job()) is not None and job.starts_ranks_anew:
            spare_this_process(job.ends_by_itself)

    @override
    def after_process_group(self) -> None:
        job = _job()
        first = self.context.control.broadcast("Hydra's folder", (job.folder, job.clock()) if job else None)
        if job is not None and first is not None:
            job.follow(*first)

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        conceal_checkpoint(checkpoint)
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


def _job() -> "Job | None":
    if "hydra.core.utils" not in sys.modules:
        return None
    from lightning_coll.engines.hydra_jobs.job import Job

    return Job.current()


def _start_children(job: "Job", launcher: Any, start_children: Callable[[], None]) -> None:
    if launcher.num_processes > 1 and submitit.is_main_program():
        raise ConfigError(
            f"Rank 0: Hydra's submitit launcher has started one task for {launcher.num_processes} devices, and that "
            f"task cannot run the app again for the other ranks. On Slurm, set "
            f"hydra.launcher.tasks_per_node={launcher.num_processes}. Else give the strategy start_method='fork'."
        )
    try:
        with job.handing_over():
            start_children()
    finally:
        job.children = launcher.procs


def spare_this_process(is_spared: Callable[[], bool]) -> None:
    """Lightning answers a failed child by killing this process too. Have it ask ``is_spared``, which may block."""

    def unless_spared(terminate_all: Callable[[], None]) -> None:
        if not is_spared():
            terminate_all()

    for thread in threading.enumerate():
        if isinstance(thread, names.ChildObserver) and names.terminate_all.name not in vars(thread):
            names.terminate_all.set(thread, partial(unless_spared, names.terminate_all(thread)))

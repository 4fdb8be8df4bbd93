"""The Hydra job that this process is running: its folder, its clock, and the ranks that it started."""

import contextlib
import os
import shutil
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn, JobStatus, run_job, setup_globals
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, read_write

from lightning_coll.comm.startup import close_world
from lightning_coll.engines.hydra_jobs.clock import Clock, unpin
from lightning_coll.engines.hydra_jobs.environment import note_config
from lightning_coll.engines.hydra_jobs.one_run import handover, started_from_outside
from lightning_coll.errors import CollError
from lightning_coll.process.call_site import outwards
from lightning_coll.process.placement import LAYOUT_VARIABLE

_LAUNCH_VARIABLES = (
    *("MASTER_ADDR", "MASTER_PORT", "NODE_RANK", "LOCAL_RANK", "WORLD_SIZE", "OMP_NUM_THREADS"),
    LAYOUT_VARIABLE,
)
_UNWIND_S = 30.0


class Spawned(NamedTuple):
    """What a spawned rank, which does not pass through ``@hydra.main``, needs of the job."""

    config: DictConfig
    clock: Clock

    def enter(self) -> None:
        if not HydraConfig.initialized():
            setup_globals()
            HydraConfig.instance().set_config(self.config)
            self.clock.pin()


class Job(Callback):
    """Lives among Hydra's callbacks until the job ends. In a sweep, it then leaves the process ready for the next."""

    def __init__(self, config: DictConfig, task_config: DictConfig, callbacks: list[Callback]) -> None:
        """``config`` has the ``hydra`` node. ``task_config`` is the copy that the app was given."""
        self.config, self._task_config, self._callbacks = config, task_config, callbacks
        self.exit_timeout_s: float | None = None
        """How long the ranks that this one started may outlast its job."""
        self.children: list[subprocess.Popen[Any]] = []
        """The launcher's own list of those ranks. Emptying it ends Lightning's watch over them."""
        self._ended = threading.Event()
        self.in_sweep = config.hydra.mode == RunMode.MULTIRUN
        self._abandoned: Path | None = None
        self._variables = {name: os.environ.get(name) for name in _LAUNCH_VARIABLES}
        self._threads = torch.get_num_threads()
        self._owns_world = not dist.is_initialized()
        self.clock().pin()
        note_config(config)
        callbacks.append(self)

    @classmethod
    def current(cls) -> "Job | None":
        """The job that called, at whatever depth, the code that asks. Hydra has it only in local variables."""
        for frame, _ in outwards(sys._getframe(1)):
            if frame.f_code is run_job.__code__ and "task_cfg" in (local := frame.f_locals):
                callbacks = local["callbacks"].callbacks
                job = next((callback for callback in callbacks if isinstance(callback, cls)), None)
                return job or cls(local["config"], local["task_cfg"], callbacks)
        return None

    @property
    def folder(self) -> Path:
        return Path(self.config.hydra.runtime.output_dir)

    @property
    def starts_ranks_anew(self) -> bool:
        """Whether this process has further jobs to run, each with new ranks."""
        return self.in_sweep and not started_from_outside()

    def for_spawned(self) -> Spawned:
        return Spawned(self.config, self.clock())

    def clock(self) -> Clock:
        return Clock.read(self.config, self._task_config)

    @contextlib.contextmanager
    def handing_over(self) -> Iterator[None]:
        """A copy of this process's command line and environment, taken in the block, starts a rank of this job."""
        arguments, variables = handover(self.clock())
        command_line, sys.argv = sys.argv, [sys.argv[0], *arguments]
        os.environ.update(variables)
        # Lightning adds hydra.run.dir to the command line, resolved. The ranks take theirs from the variables.
        node = HydraConfig.get().run._get_node("dir")  # type: ignore[attr-defined]
        folder, node._val = node._val, "."
        try:
            yield
        finally:
            sys.argv, node._val = command_line, folder
            for name in variables:
                del os.environ[name]

    def ends_by_itself(self) -> bool:
        """For another thread, once a rank has failed: wait to see whether this one gets out of the job."""
        return self._ended.wait(_UNWIND_S)

    def kill_children(self) -> None:
        """End the ranks that this one started."""
        children = list(self.children)
        self.children.clear()  # or Lightning would answer their deaths by killing this process
        for child in children:
            child.kill()
            child.wait()

    def follow(self, folder: Path, clock: Clock) -> None:
        """Take over rank 0's time, and its folder if the time went into the name, where no callback has done so."""
        clock.pin(self.config, self._task_config)
        naming = OmegaConf.to_yaml(self.config.hydra["sweep" if self.in_sweep else "run"])
        if folder == self.folder or "${now:" not in naming:
            return
        self._abandoned = self.folder
        folder.mkdir(parents=True, exist_ok=True)
        if Path.cwd() == self._abandoned.resolve():
            os.chdir(folder)
        nodes: list[Any] = [self.config.hydra, HydraConfig.get()]
        for hydra in nodes:
            with read_write(hydra.runtime):
                hydra.runtime.output_dir = str(folder)

    def on_job_end(self, config: DictConfig, job_return: JobReturn, **kwargs: Any) -> None:
        self._callbacks.remove(self)
        unpin()
        if self._abandoned is not None:
            self._clear_away(self._abandoned)
        if self.in_sweep:
            self._ended.set()
            try:
                self._end_ranks(job_return)
            finally:
                self._restore_process()

    def _clear_away(self, folder: Path) -> None:
        """Remove a folder that holds only what Hydra put there. Several ranks may be at it."""
        log = folder / f"{self.config.hydra.job.name}.log"
        with contextlib.suppress(OSError):
            if {path.name for path in folder.iterdir()} <= {log.name, self.config.hydra.output_subdir}:
                if log.exists():
                    with (self.folder / log.name).open("ab") as shared:
                        shared.write(log.read_bytes())
                shutil.rmtree(folder)

    def _end_ranks(self, job_return: JobReturn) -> None:
        children = list(self.children)
        self.children.clear()  # or Lightning would answer a failed rank by killing the whole sweep
        try:
            if job_return.status == JobStatus.FAILED:
                for child in children:
                    child.kill()
            if self._owns_world:
                close_world()  # before waiting: NCCL lets no rank go until all have closed
            for local_rank, child in enumerate(children, 1):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(self.exit_timeout_s)
                if child.returncode != 0 and job_return.status != JobStatus.FAILED:
                    how = "did not end" if child.returncode is None else f"ended with code {child.returncode}"
                    job_return.status = JobStatus.FAILED
                    job_return.return_value = CollError(f"Local rank {local_rank} {how}. See its output above.")
        finally:
            for child in children:
                child.kill()
                child.wait()

    def _restore_process(self) -> None:
        torch.set_num_threads(self._threads)
        for name, value in self._variables.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

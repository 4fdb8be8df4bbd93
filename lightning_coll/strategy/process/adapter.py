"""Device, CPUs, threads, console and run folder of this rank's process. Teardown puts back what it changed."""

import inspect
import logging
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import RichProgressBar
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.strategies import DDPStrategy
from typing_extensions import override

from lightning_coll.engines.hydra_jobs.environment import concealed
from lightning_coll.engines.process.cpus import Cpus
from lightning_coll.process import devices
from lightning_coll.process.logs import router, spare_stream, sparing_full_disk
from lightning_coll.process.placement import joined
from lightning_coll.process.run_folder import hydra_folder, local_folder
from lightning_coll.strategy.adapter import Adapter
from lightning_coll.strategy.context import RunContext
from lightning_coll.strategy.patches import Patches


class ProcessAdapter(Adapter):
    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._undo = ExitStack()
        self._cpus = Cpus(self.options, self._undo)
        self._hydra_folder: Path | None = None
        self._folder: Path | None = None

    @property
    def pinning(self) -> str:
        return self._cpus.pinning

    def run_folder(self) -> Path:
        """Rank 0's absolute, local folder for logs and reports. It may not exist yet. Safe on any thread, at any time.

        That is Hydra's output folder if there is one, else the Trainer's log folder.
        """
        return self._folder or self._own_folder()

    def at_teardown(self, action: Callable[[], object]) -> None:
        """Run ``action`` near the end of the strategy's teardown, when the later adapters have had their say."""
        self._undo.callback(action)

    @override
    def configure_launcher(self, ddp: DDPStrategy) -> None:
        self._hydra_folder = hydra_folder()  # a spawned rank is not inside Hydra
        self._cpus.check(ddp.num_processes)

    @override
    def before_process_group(self) -> None:
        self._guard_logs()
        self._prepare_console()
        devices.bind_for_trainer(self.context.device)
        self._cpus.fix_threads()

    @override
    def after_process_group(self) -> None:
        folder = self._own_folder() if self.context.rank == 0 else None
        self._folder = self.context.control.broadcast("process set-up", folder)
        self._cpus.pin(self.context.device, self.trainer.local_rank, self.trainer.num_devices)

    @override
    def teardown(self) -> None:
        joined.federated = False
        self._undo.close()
        router.backlog.clear()  # it does not belong in the file of a later run

    def _own_folder(self) -> Path:
        known = hydra_folder() or self._hydra_folder
        return known or (trainer_folder(self.trainer) if self.context.has_trainer else Path.cwd())

    def _guard_logs(self) -> None:
        """Logs get no value from the environment, and their full disk does not end the run."""
        for_good = Patches()  # Lightning finalizes loggers after the teardown, and Hydra flushes its file after the job
        for logger in self.trainer.loggers:
            for name in ("log_hyperparams", "log_metrics", "log_graph", "save", "finalize"):
                if inspect.ismethod(getattr(logger, name, None)):  # else it is guarded already, or not the logger's own
                    for_good.wrap(logger, name, _log_concealed if name == "log_hyperparams" else sparing_full_disk)
        for handler in logging.getLogger().handlers:
            if isinstance(handler, logging.FileHandler):
                spare_stream(handler.stream)
        for stream in (sys.stdout, sys.stderr):  # a batch job's are files
            self._undo.enter_context(spare_stream(stream))

    def _prepare_console(self) -> None:
        bar = self.trainer.progress_bar_callback
        if bar is not None:
            router.progress_bar = "rich" if isinstance(bar, RichProgressBar) else "tqdm"
            self._undo.callback(setattr, router, "progress_bar", None)
        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            # Callback.setup would be too late for what connecting, prepare_data and the DataModule's setup say.
            if hasattr(callback, "on_rank_start"):
                callback.on_rank_start(self.trainer)


def _log_concealed(log_hyperparams: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    plain, references = concealed((args, kwargs), dict)
    if references:  # else the logger gets its configs as they are
        args, kwargs = plain
    return sparing_full_disk(log_hyperparams, *args, **kwargs)


def trainer_folder(trainer: Trainer) -> Path:
    """``trainer.log_dir`` without its broadcast. A remote one gives way to a local one, since logs are appended to."""
    logger = trainer.logger
    folder = local_folder(logger.save_dir) if logger is not None else None
    if folder is not None and isinstance(logger, CSVLogger | TensorBoardLogger):
        folder = local_folder(logger.log_dir)
    return folder or local_folder(trainer.default_root_dir) or Path.cwd()

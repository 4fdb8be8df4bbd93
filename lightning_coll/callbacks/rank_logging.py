"""One log file for each rank, one readable console, and the start-up table."""

import faulthandler
import logging
import os
import socket
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from typing_extensions import override

from lightning_coll.callbacks.reporting import gather, log_table
from lightning_coll.errors import ConfigError
from lightning_coll.process import affinity, devices, readers
from lightning_coll.process.logs import FILE_ONLY, get_logger, router
from lightning_coll.process.readers import read_argument
from lightning_coll.process.run_folder import hydra_folder, local_folder
from lightning_coll.strategy.coll_strategy import CollStrategy
from lightning_coll.strategy.process.adapter import trainer_folder

log = get_logger(__name__)

_LEVELS = ("debug", "info", "warning", "error", "critical")


class RankLogging(Callback):
    """Write each rank's log records, warnings and fatal traceback to ``rank<N>.log`` in the run folder.

    It covers every logger of the process, under any strategy. ``print`` is left alone.

    Args:
        level: The lowest level that is kept, by name or number.
        console_ranks: The global ranks whose ordinary lines reach the console, or ``"all"``. Warnings and errors do
            so from every rank.
        format: ``"text"``, or ``"json"`` for one object a line, in the files and on the console.
        dirpath: A local folder for the files, instead of the run folder.
    """

    def __init__(
        self,
        *,
        level: str | int = "INFO",
        console_ranks: Sequence[int] | int | str = (0,),
        format: str = "text",
        dirpath: str | Path | None = None,
    ) -> None:
        self.level: int = read_argument(self, "level", level, _level)
        self.console_ranks: list[int] | None = read_argument(self, "console_ranks", console_ranks, _ranks)
        self.format: str = read_argument(self, "format", format, readers.one_of("text", "json"))
        self.dirpath: Path | None = None if dirpath is None else read_argument(self, "dirpath", dirpath, _dirpath)
        self._undo: ExitStack | None = None
        self._writing = False
        self._introduced = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_undo": None, "_writing": False}

    def on_rank_start(self, trainer: Trainer) -> ExitStack:
        """Start capturing. ``CollStrategy`` calls this before the ranks connect; the file comes later."""
        if self._undo is None:
            if sum(isinstance(each, RankLogging) for each in trainer.callbacks) > 1:  # type: ignore[attr-defined]
                raise ConfigError(
                    "The Trainer has more than one RankLogging, but a process has one console. Keep one: "
                    "default_callbacks() already includes it."
                )
            if absent := [rank for rank in self.console_ranks or () if rank >= trainer.world_size]:
                raise ConfigError(
                    f"RankLogging(console_ranks={self.console_ranks}): there is no rank {absent[0]}. "
                    f"Choose from 0 to {trainer.world_size - 1}, or use 'all'."
                )
            self._undo = ExitStack()
            self._undo.enter_context(router.capturing(self.level, self.console_ranks, self.format == "json"))
        return self._undo

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # No sooner: CSVLogger warns if it finds files in its new folder.
        folder = self._folder(trainer)
        if not isinstance(trainer.strategy, CollStrategy):
            folder = trainer.strategy.broadcast(folder)
        self._start_file(trainer, folder)
        if not self._introduced:
            self._introduced = True
            rows = gather(trainer, "RankLogging", _introduction(trainer))
            if trainer.is_global_zero:
                log_table(log, f"Ranks, with their logs in {folder}", rows)

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._undo is None:  # a spawning parent, or a failure before this process became a rank
            return
        self._start_file(trainer, self._folder(trainer))
        if isinstance(exception, SystemExit | KeyboardInterrupt):
            _write_to_file(logging.WARNING, f"Stopped by {exception!r}.")
        else:  # Python prints it on the console
            _write_to_file(logging.CRITICAL, f"This rank failed at step {trainer.global_step}.", exception)
        # Lightning skips a callback's teardown now, and the strategy has yet to say what it knows.
        if isinstance(trainer.strategy, CollStrategy):
            trainer.strategy.process.at_teardown(self._stop)
        else:
            self._stop()

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._stop()

    def _folder(self, trainer: Trainer) -> Path:
        if isinstance(trainer.strategy, CollStrategy):
            return self.dirpath or trainer.strategy.process.run_folder()
        return self.dirpath or hydra_folder() or trainer_folder(trainer)

    def _start_file(self, trainer: Trainer, folder: Path) -> None:
        undo = self.on_rank_start(trainer)
        if self._writing:
            return
        self._writing = True
        path = folder / f"rank{trainer.global_rank}.log"
        try:
            file = undo.enter_context(router.writing_to(path))
        except OSError as error:  # not worth a run, and it must not hide the exception that is being handled
            log.warning("This rank has no log file: %s. Set RankLogging(dirpath=...) to a writable folder.", error)
            return
        if self.format == "text" and not faulthandler.is_enabled():
            faulthandler.enable(file)  # the stacks of a crash in native code
            undo.callback(faulthandler.disable)

    def _stop(self) -> None:
        undo, self._undo, self._writing = self._undo, None, False
        if undo is not None:
            undo.close()


def _write_to_file(level: int, message: str, error: BaseException | None = None) -> None:
    """Not through the logger: ``logging.config`` disables the existing ones by default."""
    details = (type(error), error, error.__traceback__) if error is not None else None
    router.handle(log.makeRecord(log.name, level, __file__, 0, message, (), details, extra=FILE_ONLY))


def _introduction(trainer: Trainer) -> dict[str, object]:
    strategy = trainer.strategy
    cpus = affinity.format_cpus(affinity.allowed_cpus()) or "any"
    return {
        "rank": trainer.global_rank,
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "device": devices.describe(strategy.root_device),
        "CPUs": f"{cpus} ({strategy.process.pinning})" if isinstance(strategy, CollStrategy) else cpus,
        "threads": torch.get_num_threads(),
        "backend": str(dist.get_backend()) if dist.is_initialized() else "none",
    }


def _dirpath(value: Any) -> Path:
    folder = local_folder(value) if isinstance(value, str | os.PathLike) else None
    if folder is None:
        raise readers.Expected("a local folder, since lines are appended.")
    return folder


def _level(value: Any) -> int:
    if isinstance(value, int):
        return max(1, readers.index(value))  # on a logger, 0 would mean "as its parent"
    return getattr(logging, readers.one_of(*_LEVELS)(value).upper())


def _ranks(value: Any) -> list[int] | None:
    if isinstance(value, str) and not value.strip().isdecimal():
        readers.one_of("all")(value)
        return None
    return readers.list_of(readers.index)([value] if isinstance(value, int | str) else value)

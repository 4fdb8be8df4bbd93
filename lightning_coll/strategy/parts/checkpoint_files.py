"""Checkpoint files: written by rank 0, durable, and verified when read."""

import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO, CheckpointIO
from lightning.pytorch.trainer.states import TrainerFn

from lightning_coll.comm.control import ControlChannel
from lightning_coll.engines.checkpoints import archive, sharing, storage
from lightning_coll.engines.checkpoints.background import BackgroundJobs
from lightning_coll.engines.checkpoints.snapshot import UNPICKLABLE, Snapshots, storage_addresses
from lightning_coll.errors import CheckpointError
from lightning_coll.local.logs import get_logger
from lightning_coll.strategy.internals import checkpoints as lightning
from lightning_coll.strategy.internals.signals import forks_ranks
from lightning_coll.strategy.parts.checkpoint_reading import FORMAT_VERSION, CheckpointReader, uses_stock
from lightning_coll.strategy.parts.part import STATE_KEY, Part

if TYPE_CHECKING:
    from lightning_coll.strategy.coll_strategy import CollStrategy

log = get_logger(__name__)

T = TypeVar("T")

WRITE_FAILED = signal.NSIG
"""The stop request of a failed background write. No signal has this number."""


class CheckpointFiles(Part):
    """Every rank calls these methods, and rank 0 does the work. Its errors are raised on all."""

    def __init__(self, strategy: "CollStrategy") -> None:
        super().__init__(strategy)
        self._reader = CheckpointReader(self)
        self._snapshots = Snapshots()
        self._jobs: BackgroundJobs | None = None
        self._pending = False
        """Rank 0 has been given background work since the last flush. Equal on all ranks."""
        self._after_commit: list[Callable[[], None]] = []
        self._background: bool | None = None
        self._snapshot: dict[str, Any] | None = None

    # The run

    def after_process_group(self) -> None:
        trainer, patches = self.trainer, self.strategy.patches
        self._jobs = BackgroundJobs(self._report_failure)
        lightning.wrap_resume(trainer, patches, self._reader.choose)
        # Before the state is gathered, not only before it is copied: else two snapshots would be in memory.
        patches.wrap(trainer, "save_checkpoint", self._after_flush)
        patches.wrap(trainer.fit_loop, "on_run_end", self._after_flush)
        for callback in trainer.checkpoint_callbacks:
            if isinstance(callback, ModelCheckpoint):
                lightning.route_links(callback, patches, self._link)
                lightning.skip_last_if(callback, patches, self._lacks_shards)
                if not isinstance(callback, lightning.CheckpointBase):
                    patches.wrap(callback, "file_exists", self._after_flush)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        fitting = self._jobs is not None and self.trainer.state.fn == TrainerFn.FITTING
        if fitting and checkpoint.get(STATE_KEY, {}).get("partial") and self.strategy.is_global_zero:
            log.warning("The optimizer starts anew: this checkpoint was saved during a failure, without its shards.")

    def on_train_end(self) -> None:
        self.flush()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[STATE_KEY]["version"] = FORMAT_VERSION
        if "optimizer_states" in checkpoint and self._lacks_shards():
            checkpoint[STATE_KEY]["partial"] = True

    def teardown(self) -> None:
        jobs, self._jobs = self._jobs, None
        self._pending, self._after_commit, self._reader = False, [], CheckpointReader(self)
        self._snapshots.release()
        try:
            if jobs is not None:
                jobs.wait()
        except CheckpointError:
            if not self.trainer.interrupted:  # else it has been logged, and must not hide the first error
                raise

    # What the strategy delegates

    def save(self, checkpoint: dict[str, Any], path: Any, storage_options: Any) -> None:
        self.flush()
        if self.strategy.failing and forks_ranks(self.strategy) and not dist.is_initialized():
            return  # the parent of spawned or forked ranks has none of their training, and rank 0 has run this hook
        self._save(lambda: self._take_snapshot(checkpoint), path, storage_options)

    def load(self, path: Any, weights_only: bool | None) -> dict[str, Any]:
        return self._reader.load(path, weights_only)

    def remove(self, path: Any) -> None:
        """Remove ``path`` once all earlier writes are durable. Rank 0 may call this alone."""

        def remove() -> None:
            try:
                self.io.remove_checkpoint(path)
            except OSError as error:
                log.warning("Rank 0 could not remove the old checkpoint %s: %s", path, error)

        if self.strategy.is_global_zero:
            self._in_order(remove)

    def host_tensor(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Room to gather state into. For a background save it is the last snapshot's, which needs no fresh pages."""
        if self._background and not self._pending:
            return self._snapshots.lend(shape, strides, dtype)
        return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")

    # What RankZeroCheckpoint and the stop use

    @contextmanager
    def one_moment(self, background: bool) -> Iterator[None]:
        """Saves in this block may return before the write, and ``save_again`` may repeat them."""
        self._background = background
        try:
            yield
        finally:
            self._background = self._snapshot = None

    def save_again(self, path: str, callback_states: dict[str, Any]) -> None:
        """Write the last snapshot to a second path, with these callbacks' states brought up to date."""

        def update() -> tuple[dict[str, Any], bool]:
            assert self._snapshot is not None
            snapshot = dict(self._snapshot)
            if "callbacks" in snapshot:
                snapshot["callbacks"] = {**snapshot["callbacks"], **Snapshots().take(callback_states)}
            return snapshot, self._pending

        self._save(update, path, None)

    def after_commit(self, action: Callable[[], None]) -> None:
        """Run ``action`` on this thread, once all that has been saved so far is durable."""
        self._after_commit.append(action)
        self.poll()

    def poll(self) -> None:
        """Run the actions that are due. No rank waits."""
        while self._after_commit and (self._jobs is None or self._jobs.succeeded):
            self._after_commit.pop(0)()

    def flush(self) -> None:
        """Wait until all is on disk."""
        if not self._pending:
            return
        self._pending = False
        actions, self._after_commit = self._after_commit, []
        try:
            self.on_rank_zero("the wait for a checkpoint's write", self._wait)
        except CheckpointError:
            if not self.strategy.failing:
                raise
        else:
            for action in actions:
                action()

    # Rank 0 and the others

    @property
    def alone(self) -> bool:
        """Whether there are no other ranks to count on."""
        return not dist.is_initialized() or self.strategy.failing or self.strategy.world_size == 1

    @property
    def io(self) -> CheckpointIO:
        """The plugin. ``AsyncCheckpointIO`` is set aside: our own thread does its job, in order and in less memory."""
        io = self.strategy.checkpoint_io
        return io.checkpoint_io if type(io) is AsyncCheckpointIO and io.checkpoint_io is not None else io

    def on_rank_zero(self, call: str, action: Callable[[], T]) -> T | None:
        control = ControlChannel((0,), None) if self.alone else self.strategy.control
        return sharing.on_rank_zero(control, self.strategy.is_global_zero, call, action)

    # Writing

    def _save(self, prepare: Callable[[], tuple[dict[str, Any], bool]], path: Any, storage_options: Any) -> None:
        """``prepare`` returns what to write, and whether training may go on meanwhile."""

        def save() -> None:
            with _naming(path):
                snapshot, can_wait = prepare()
            self._snapshot = None if self._background is None else snapshot
            target = self._target(path, snapshot)
            if can_wait and self._jobs is not None:
                self._jobs.submit(lambda: self._write(snapshot, target, storage_options))
            else:
                self._write(snapshot, target, storage_options)

        try:
            self.on_rank_zero("save_checkpoint", save)
        except CheckpointError as error:
            if not self.strategy.failing or self._jobs is None:
                raise
            log.error("%s", error)  # an exception hook that raises hides the first error, and skips the teardown
        self._pending |= self._in_background()

    def _in_background(self) -> bool:
        wanted = (
            type(self.strategy.checkpoint_io) is AsyncCheckpointIO if self._background is None else self._background
        )
        return wanted and self._jobs is not None and not self.trainer.interrupted

    def _take_snapshot(self, checkpoint: dict[str, Any]) -> tuple[dict[str, Any], bool]:
        background, is_ours = self._in_background(), uses_stock(self.io, "save_checkpoint")
        try:
            return self._snapshots.take(checkpoint, self._gathered(checkpoint) if background else None), background
        except UNPICKLABLE:
            if is_ours:
                raise
            return checkpoint, False  # the plugin may have a serialiser that can
        finally:
            if not (background and is_ours):  # a plugin may keep what it is given
                self._snapshots.release()

    def _gathered(self, checkpoint: dict[str, Any]) -> set[int]:
        """The storages of optimizer state that was gathered for this checkpoint, and so is a copy already."""
        addresses: set[int] = set()
        for optimizer, saved in zip(self.strategy.optimizers, checkpoint.get("optimizer_states", ()), strict=False):
            if self.strategy.gradients.is_sharded(optimizer):
                addresses |= storage_addresses(saved.get("state")) - storage_addresses(optimizer.state)
        return addresses

    def _target(self, path: Any, checkpoint: dict[str, Any]) -> Any:
        if not uses_stock(self.io, "save_checkpoint") and not checkpoint[STATE_KEY].get("partial"):
            return path
        path = storage.absolute(str(path))  # the working directory may change before the write
        if checkpoint[STATE_KEY].get("partial") and storage.exists(path):
            folder, name = os.path.split(path)
            beside = os.path.join(folder, f"partial-{name}")
            log.warning("Keeping %s, and saving the checkpoint that lacks optimizer state as %s.", path, beside)
            return beside
        return path

    def _write(self, checkpoint: dict[str, Any], path: Any, storage_options: Any) -> None:
        with _naming(path):
            if uses_stock(self.io, "save_checkpoint") and storage_options is None:
                archive.save(checkpoint, path)
            else:
                self.io.save_checkpoint(checkpoint, path, storage_options=storage_options)

    def _link(self, path: str, target: str) -> None:
        def link() -> None:
            with _naming(path):
                storage.write_link(path, target)

        self.on_rank_zero("the link to the last checkpoint", lambda: self._in_order(link))

    def _in_order(self, job: Callable[[], None]) -> None:
        if self._pending and self._jobs is not None:
            self._jobs.submit(job)
        else:
            job()

    def _report_failure(self, error: BaseException) -> None:
        """From the writer's thread. The next save may be hours away, so ask the ranks to meet now."""
        log.error("%s", error)
        control = self.strategy.control
        control.stop_request = control.stop_request or WRITE_FAILED

    def _wait(self) -> None:
        assert self._jobs is not None
        try:
            self._jobs.wait()
        finally:
            if self.strategy.control.stop_request == WRITE_FAILED:  # the ranks have met, and the caller may catch it
                self.strategy.control.stop_request = 0

    def _after_flush(self, original: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        self.flush()
        return original(*args, **kwargs)

    def _lacks_shards(self) -> bool:
        return self.strategy.failing and any(map(self.strategy.gradients.is_sharded, self.strategy.optimizers))


@contextmanager
def _naming(path: Any) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt | SystemExit) and threading.current_thread() is threading.main_thread():
            raise
        fix = " Check the free space and the permissions there." if isinstance(error, OSError) else ""
        raise CheckpointError(
            f"Rank 0 could not write the checkpoint {path}: {sharing.describe(error)}. Earlier files are whole.{fix}"
        ) from error

"""Checkpoint files: written by rank 0, durable, and verified when read."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import Callback, ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO, CheckpointIO
from lightning.pytorch.strategies import DDPStrategy

from lightning_coll.engines.checkpoints import storage
from lightning_coll.engines.checkpoints.background import BackgroundJobs
from lightning_coll.engines.checkpoints.env_references import stored_state
from lightning_coll.engines.checkpoints.format import FORMAT_VERSION, STATE_KEY
from lightning_coll.engines.checkpoints.plain import loads_without_code
from lightning_coll.engines.checkpoints.snapshot import UNPICKLABLE, Snapshots, storage_addresses
from lightning_coll.engines.parallel.masters import masters_of
from lightning_coll.engines.parallel.sharded_state import fresh_tensor, is_sharded, own_shares
from lightning_coll.errors import CheckpointError
from lightning_coll.fabric.common.checkpoint_plugin import CheckpointPlugin, write_errors
from lightning_coll.process.garbage import collector_paused
from lightning_coll.process.logs import get_logger
from lightning_coll.strategy import lightning_names as names
from lightning_coll.strategy.adapter import Adapter
from lightning_coll.strategy.checkpoints.reading import CheckpointReader, on_rank_zero
from lightning_coll.strategy.context import RunContext
from lightning_coll.strategy.lightning_subclasses import makes_own_link
from lightning_coll.strategy.loop_events import Order
from lightning_coll.strategy.user_code import callbacks_of

log = get_logger(__name__)

WRITE_FAILED = signal.NSIG
"""The stop request of a failed background write. No signal has this number."""


class CheckpointAdapter(Adapter):
    """Every rank calls these methods, and rank 0 does the work. Its errors are raised on all."""

    def __init__(self, context: RunContext, plugin: Callable[[], CheckpointIO]) -> None:
        super().__init__(context)
        self._plugin = CheckpointPlugin(plugin, AsyncCheckpointIO)
        self._reader = CheckpointReader(context, self._plugin)
        self._snapshots = Snapshots()
        self._jobs = BackgroundJobs(self._report_failure)
        self._running = self._forks_ranks = self._is_settled = False
        self._pending = False
        """Rank 0 has been given background work since the last flush. Equal on all ranks."""
        self._after_commit: list[Callable[[], None]] = []
        self._background: bool | None = None
        """``None`` outside ``one_snapshot``."""
        self._snapshot: dict[str, Any] | None = None

    # The run

    def configure_launcher(self, ddp: DDPStrategy) -> None:
        self._forks_ranks = isinstance(ddp.launcher, names.ForkLauncher)

    def after_process_group(self) -> None:
        events, self._running, self._is_settled = self.context.events, True, False
        events.read_checkpoint.around(Order.CHECKPOINTS, self._reader.read_chosen)
        events.read_checkpoint.before(Order.CHECKPOINTS, self.flush)
        # Before the state is gathered, not only before it is copied: else two snapshots would be in memory.
        events.save_checkpoint.before(Order.CHECKPOINTS, self.flush)
        events.save_checkpoint.around(Order.CHECKPOINTS, _without_collector)
        events.train_end_hooks.before(Order.CHECKPOINTS, self.flush)
        # RankZeroCheckpoint has flushed before its first file, and its second must not wait for the first.
        events.checkpoint_exists.before(Order.CHECKPOINTS, lambda: self.flush() if self._background is None else None)
        events.link_last.around(Order.CHECKPOINTS, self._link, with_owner=True)
        events.save_last.around(Order.CHECKPOINTS, lambda save, *args: None if self._lacks_shards() else save(*args))

    def on_train_end(self) -> None:
        self.flush()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[STATE_KEY]["version"] = FORMAT_VERSION
        if self._reader.run is not None:
            checkpoint[STATE_KEY]["run"] = asdict(self._reader.run)
        lacks_average = self._callbacks_hold_shards() and "averaging_state" not in checkpoint
        if "optimizer_states" in checkpoint and (self._lacks_shards() or lacks_average):
            checkpoint[STATE_KEY]["partial"] = True

    def teardown(self) -> None:
        self._running, self._pending, self._after_commit = False, False, []
        self._reader.end_run()
        self._snapshots.release()
        try:
            self._jobs.wait()
        except CheckpointError:
            if not self.trainer.interrupted:  # else it has been logged, and must not hide the first error
                raise

    # What the strategy delegates

    def save(self, checkpoint: dict[str, Any], path: Any, storage_options: Any) -> None:
        self.flush()
        self._save(lambda: self._take_snapshot(checkpoint), path, storage_options)

    @property
    def in_parent(self) -> bool:
        """Whether this process only starts the ranks, by fork or spawn. Lightning hands it their final weights."""
        return self._forks_ranks and not dist.is_initialized()

    def save_in_parent(self, checkpoint: dict[str, Any], path: Any, storage_options: Any) -> None:
        trainer, in_exception_hook = names.saving_trainer()
        if in_exception_hook:  # rank 0 has run the same hook
            return
        if trainer is not None and trainer.interrupted:
            raise CheckpointError(
                f"Not saving {path}: the ranks have failed, and this process, which only started them, has none of "
                "their training. Let rank 0 save, with OnExceptionCheckpoint or save_on_exception=True."
            )
        checkpoint[STATE_KEY] = stored_state({**checkpoint[STATE_KEY], "version": FORMAT_VERSION})
        with write_errors(path):
            snapshot = Snapshots().take(checkpoint, None) if self._plugin.is_stock() else checkpoint
        self._plugin.save(snapshot, self._target(path, snapshot), storage_options)

    def load(self, path: Any, weights_only: bool | None) -> dict[str, Any]:
        self.flush()
        return self._reader.load(path, weights_only)

    def remove(self, path: Any) -> None:
        """Remove ``path`` once all earlier writes are durable. Rank 0 may call this alone."""
        if self.context.rank == 0:
            self._in_order(partial(self._plugin.remove, path))

    def host_tensor(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        """Room to gather state into. For a background save it is the last snapshot's, which needs no fresh pages."""
        if self._background and not self._pending:
            return self._snapshots.lend(count, dtype, self._pins())
        return fresh_tensor(count, dtype)

    # What RankZeroCheckpoint and the stop use

    @contextmanager
    def one_snapshot(self, background: bool) -> Iterator[None]:
        """Saves in this block may return before the write, and ``save_again`` may repeat them."""
        self._run_due_actions()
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
        self._run_due_actions()

    def _run_due_actions(self) -> None:
        while self._after_commit and self._jobs.succeeded:
            self._after_commit.pop(0)()

    def flush(self) -> None:
        """Wait until all is on disk."""
        if not self._pending:
            return
        self._pending = False
        actions, self._after_commit = self._after_commit, []
        try:
            on_rank_zero(self.context, "the wait for a checkpoint's write", self._wait)
        except CheckpointError:
            if not self.context.in_exception_hooks:
                raise
        else:
            for action in actions:
                action()

    def share_run(self) -> None:
        """Let any rank mark a file as this run's. Collective."""
        self._reader.run = self.context.control.broadcast("the run's description", self._reader.run)

    def settle(self) -> None:
        """As ``flush``, with no other rank, and later saves wait for their write. A failed one has been logged."""
        self._pending, self._after_commit, self._is_settled = False, [], True
        with suppress(CheckpointError):
            self._jobs.wait()

    # Writing

    def _save(self, prepare: Callable[[], tuple[dict[str, Any], bool]], path: Any, storage_options: Any) -> None:
        """``prepare`` returns what to write, and whether training may go on meanwhile."""

        def save() -> None:
            with write_errors(path):
                snapshot, can_wait = prepare()
            self._snapshot = None if self._background is None else snapshot
            write = partial(self._plugin.save, snapshot, self._target(path, snapshot), storage_options)
            if can_wait:
                self._jobs.submit(write)
            else:
                write()

        try:
            on_rank_zero(self.context, "save_checkpoint", save)
        except CheckpointError as error:
            if not self.context.in_exception_hooks:
                raise
            log.error("%s", error)  # an exception hook that raises hides the first error, and skips the teardown
        self._pending |= self._in_background()

    def _in_background(self) -> bool:
        wanted = self._plugin.is_async if self._background is None else self._background
        return wanted and self._running and not self.trainer.interrupted and not self._is_settled

    def _take_snapshot(self, checkpoint: dict[str, Any]) -> tuple[dict[str, Any], bool]:
        background, is_ours = self._in_background(), self._plugin.is_stock()
        # Lightning's own copy of rank 0's loader states, which only another strategy would read.
        loop = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {})
        if not loads_without_code(loop.get("combined_loader")):
            del loop["combined_loader"]
        checkpoint = {**checkpoint, STATE_KEY: stored_state(checkpoint[STATE_KEY])}
        try:
            # A rescue that runs out of time is left to finish its write while the objects change.
            stable = self._gathered(checkpoint) if background or self._is_settled else None
            return self._snapshots.take(checkpoint, stable, self._pins()), background
        except UNPICKLABLE:
            if is_ours:
                raise
            return checkpoint, False  # the plugin may have a serialiser that can
        finally:
            if not (background and is_ours):  # a plugin may keep what it is given
                self._snapshots.release()

    def _pins(self) -> bool:
        """Pinning memory takes longer than one copy saves, so it is only for snapshots whose memory is reused."""
        return self.context.device.type != "cpu" and self._in_background() and self._plugin.is_stock()

    def _gathered(self, checkpoint: dict[str, Any]) -> set[int]:
        """The storages of optimizer state that was gathered for this checkpoint, and so is a copy already."""
        addresses: set[int] = set()
        for optimizer, saved in zip(self.context.optimizers, checkpoint.get("optimizer_states", ()), strict=False):
            if is_sharded(optimizer):
                with own_shares(self.context.optimizers):
                    addresses |= storage_addresses(saved.get("state")) - storage_addresses(optimizer.state)
        return addresses

    def _target(self, path: Any, checkpoint: dict[str, Any]) -> Any:
        if not self._plugin.is_stock() and not checkpoint[STATE_KEY].get("partial"):
            return path
        path = storage.absolute(str(path))  # the working directory may change before the write
        if checkpoint[STATE_KEY].get("partial") and storage.exists(path):
            folder, name = os.path.split(path)
            beside = os.path.join(folder, f"partial-{name}")
            log.warning("Keeping %s, and saving the checkpoint that lacks sharded state as %s.", path, beside)
            return beside
        return path

    def _link(
        self, callback: ModelCheckpoint, stock: Callable[..., None], trainer: Any, target: str, path: str
    ) -> None:
        """Lightning's own removes the old link first."""
        if makes_own_link(callback):
            return stock(trainer, target, path)

        def link() -> None:
            with write_errors(path):
                storage.write_link(path, target)

        on_rank_zero(self.context, "the link to the last checkpoint", lambda: self._in_order(link))

    def _in_order(self, job: Callable[[], None]) -> None:
        if self._pending:
            self._jobs.submit(job)
        else:
            job()

    def _report_failure(self, error: BaseException) -> None:
        """From the writer's thread. The next save may be hours away, so ask the ranks to meet now."""
        log.error("%s", error)
        control = self.context.control
        control.stop_request = control.stop_request or WRITE_FAILED

    def _wait(self) -> None:
        try:
            self._jobs.wait()
        finally:
            if self.context.control.stop_request == WRITE_FAILED:  # the ranks have met, and the caller may catch it
                self.context.control.stop_request = 0

    def _lacks_shards(self) -> bool:
        context = self.context
        has_cut_masters = self.options.master_weights and bool(masters_of(context.module).cuts)
        holds_shards = any(map(is_sharded, context.optimizers)) or has_cut_masters or self._callbacks_hold_shards()
        return context.cut_off and holds_shards

    def _callbacks_hold_shards(self) -> bool:
        with suppress(RuntimeError):  # a module that was only connected leads to no Trainer
            return any(getattr(callback, "holds_shards", False) for callback in callbacks_of(self.trainer, Callback))
        return False


@collector_paused()
def _without_collector(save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    save(*args, **kwargs)

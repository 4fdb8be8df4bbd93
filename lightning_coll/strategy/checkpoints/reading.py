"""How the checkpoint that a run starts from reaches the ranks. Only rank 0 looks at files."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from lightning.pytorch.trainer.states import TrainerFn

from lightning_coll.comm.control import ControlChannel
from lightning_coll.comm.groups import groups
from lightning_coll.engines.checkpoints import sharing
from lightning_coll.engines.checkpoints.env_references import reveal_checkpoint
from lightning_coll.engines.checkpoints.format import STATE_KEY
from lightning_coll.engines.checkpoints.identity import Run
from lightning_coll.engines.checkpoints.newest import warn_of_changes
from lightning_coll.engines.checkpoints.plain import NeedsTrust, from_plain
from lightning_coll.engines.checkpoints.snapshot import UNPICKLABLE, Packed, pack
from lightning_coll.errors import CheckpointError
from lightning_coll.fabric.common.checkpoint_plugin import CheckpointPlugin
from lightning_coll.process.garbage import collector_paused
from lightning_coll.process.logs import get_logger
from lightning_coll.strategy.checkpoints import choice
from lightning_coll.strategy.context import RunContext
from lightning_coll.strategy.lightning_versions import weights_only_in_force, weights_only_keyword

log = get_logger(__name__)

T = TypeVar("T")


def on_rank_zero(context: RunContext, call: str, action: Callable[[], T]) -> T | None:
    """Every rank that can still be reached returns the result of ``action``, or raises its error."""
    control = ControlChannel((0,), None) if _is_alone(context) else context.control
    return sharing.on_rank_zero(control, context.rank == 0, call, action)


def _is_alone(context: RunContext) -> bool:
    return context.cut_off or context.world_size == 1


class CheckpointReader:
    def __init__(self, context: RunContext, plugin: CheckpointPlugin) -> None:
        self._context, self._plugin = context, plugin
        self.run: Run | None = None
        """On rank 0: the latest fit's run, which checkpoints are marked with."""
        self._fitted = 0
        """The ``id`` of that fit's module."""
        self._chosen: tuple[str, dict[str, Any]] | None = None
        self._has_started = False

    def end_run(self) -> None:
        self._chosen, self._has_started = None, False

    @collector_paused()
    def read_chosen(self, read: Callable[..., None], checkpoint_path: Any = None, weights_only: Any = None) -> None:
        """All ranks resume from rank 0's path, whatever the others have found on their own disks."""
        is_first, self._has_started = not self._has_started, True  # later on, a tuner restores a file of its own
        weights_only = weights_only_in_force(weights_only)
        wants_last = is_first and choice.take_request_for_last(self._context.trainer, checkpoint_path)

        def choose() -> Any:
            return self._choose(checkpoint_path, wants_last, weights_only) if is_first else checkpoint_path

        read(on_rank_zero(self._context, "the choice of a checkpoint", choose), **weights_only_keyword(weights_only))

    def load(self, path: Any, weights_only: bool | None) -> dict[str, Any]:
        weights_only = weights_only_in_force(weights_only)
        context, checkpoint = self._context, self._share(path, weights_only)
        if STATE_KEY not in checkpoint:
            return checkpoint
        resuming = self._has_started and context.trainer.state.fn == TrainerFn.FITTING
        reveal_checkpoint(checkpoint, resuming=True)
        try:
            checkpoint[STATE_KEY] = from_plain(checkpoint[STATE_KEY], trusted=weights_only is False)
        except NeedsTrust as need:
            if resuming:  # else none of it is used
                raise CheckpointError(
                    f"Rank {context.rank} cannot resume from {path} without running the code "
                    f"of {need}, whose state it holds. If you trust the file, pass weights_only=False to fit."
                ) from None
        if resuming and checkpoint[STATE_KEY].get("partial") and context.rank == 0:
            log.warning("The optimizer starts anew: this checkpoint was saved by one rank alone, without its shards.")
        return checkpoint

    def _share(self, path: Any, weights_only: bool | None) -> dict[str, Any]:
        context, alone = self._context, _is_alone(self._context)
        checkpoint: dict[str, Any] = {}
        packed: Packed | None = None

        def read() -> bool:
            nonlocal checkpoint, packed
            chosen, self._chosen = self._chosen, None
            checkpoint = chosen[1] if chosen and chosen[0] == path else self._plugin.load(path, weights_only)
            try:
                packed = None if alone else pack(checkpoint)
            except UNPICKLABLE:  # a plugin with a serialiser of its own: each rank has to read for itself
                return False
            return True

        can_send = on_rank_zero(context, "load_checkpoint", read)
        if alone:
            return checkpoint
        if can_send:
            received = sharing.broadcast_packed(groups.world, "load_checkpoint", packed)
            return checkpoint if context.rank == 0 else received
        if context.rank != 0:
            checkpoint = self._plugin.io.load_checkpoint(path, **weights_only_keyword(weights_only))
        steps = context.control.gather("load_checkpoint", checkpoint.get("global_step"))
        if len(set(steps)) > 1:
            raise CheckpointError(f"Ranks read different copies of {path}, at steps {steps}. Copy rank 0's to all.")
        return checkpoint

    def _choose(self, path: Any, wants_last: bool, weights_only: bool | None) -> Any:
        trainer, read = self._context.trainer, partial(self._plugin.load, weights_only=weights_only)
        fitting, is_stock = trainer.state.fn == TrainerFn.FITTING, self._plugin.is_stock()
        run = choice.describe_run(trainer, self._context.options.seed) if fitting or self.run is None else self.run
        checkpoint = None
        if wants_last:
            earlier = self.run if self._fitted == id(trainer.lightning_module) else None
            path, checkpoint, run_id = choice.find_last(trainer, run, read, is_stock, earlier) or (None, None, run.id)
            run = replace(run, id=run_id)
        elif path:
            checkpoint = read(path)
        if checkpoint is not None:
            self._chosen = path, checkpoint
            if fitting:
                warn_of_changes(run, checkpoint, str(path))
            if is_stock:  # else the files may be anywhere
                choice.keep_best_files(trainer, checkpoint, str(path), run, wants_last)
        if fitting:
            self.run, self._fitted = run, id(trainer.lightning_module)
        return path

"""Which checkpoint a run starts from, and how it reaches the ranks. Only rank 0 looks at files."""

import pickle
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.plugins import CheckpointIO, TorchCheckpointIO
from lightning.pytorch.trainer.states import TrainerFn

from lightning_coll.engines.checkpoints import archive, storage
from lightning_coll.engines.checkpoints.newest import UnusableCheckpoint, read_newest
from lightning_coll.engines.checkpoints.sharing import broadcast_packed, describe
from lightning_coll.engines.checkpoints.snapshot import UNPICKLABLE, Packed, pack
from lightning_coll.errors import CheckpointError
from lightning_coll.strategy.internals.checkpoints import last_files, stop_saver, take_request_for_last
from lightning_coll.strategy.internals.trainer_arguments import given_ckpt_path
from lightning_coll.strategy.parts.part import STATE_KEY

if TYPE_CHECKING:
    from lightning_coll.strategy.parts.checkpoint_files import CheckpointFiles

FORMAT_VERSION = 1
"""Of ``checkpoint[STATE_KEY]``. Raise it when older releases would misread what this one writes."""


def uses_stock(io: CheckpointIO | None, method: str) -> bool:
    """Whether ``io`` does this as Lightning's default does, so that we may do it better."""
    return getattr(getattr(io, method, None), "__func__", None) is getattr(TorchCheckpointIO, method)


class CheckpointReader:
    """The reading half of ``CheckpointFiles``."""

    def __init__(self, files: "CheckpointFiles") -> None:
        self._files = files
        self._chosen: tuple[str, dict[str, Any]] | None = None

    def choose(self, path: Any, weights_only: bool | None) -> Any:
        """The path that all ranks resume from: rank 0's, whatever the others have found on their own disks."""
        wants_last = take_request_for_last(self._files.trainer)
        self._files.flush()
        return self._files.on_rank_zero(
            "the choice of a checkpoint", lambda: self._choose(path, wants_last, weights_only)
        )

    def load(self, path: Any, weights_only: bool | None) -> dict[str, Any]:
        files = self._files
        files.flush()
        checkpoint: dict[str, Any] = {}
        packed: Packed | None = None

        def read() -> bool:
            nonlocal checkpoint, packed
            chosen, self._chosen = self._chosen, None
            checkpoint = chosen[1] if chosen and chosen[0] == path else self._read(path, weights_only)
            try:
                packed = None if files.alone else pack(checkpoint)
            except UNPICKLABLE:  # a plugin with a serialiser of its own: each rank has to read for itself
                return False
            return True

        can_send = files.on_rank_zero("load_checkpoint", read)
        if files.alone:
            return checkpoint
        if can_send:
            received = broadcast_packed(files.strategy.control, "load_checkpoint", packed)
            return checkpoint if files.strategy.is_global_zero else received
        if not files.strategy.is_global_zero:
            checkpoint = files.io.load_checkpoint(path, weights_only=weights_only)
        steps = files.strategy.control.gather("load_checkpoint", checkpoint.get("global_step"))
        if len(set(steps)) > 1:
            raise CheckpointError(f"Ranks read different copies of {path}, at steps {steps}. Copy rank 0's to all.")
        return checkpoint

    def _choose(self, path: Any, wants_last: bool, weights_only: bool | None) -> Any:
        trainer = self._files.trainer
        if path is None and not wants_last and stop_saver(trainer) and given_ckpt_path() == "last":
            raise CheckpointError(
                'Rank 0 cannot look for ckpt_path="last": RankZeroCheckpoint comes from configure_callbacks, which '
                "Lightning calls too late, so every restart would begin afresh. Pass it in Trainer(callbacks=...)."
            )
        on_exception = {one.ckpt_path for one in trainer.checkpoint_callbacks if isinstance(one, OnExceptionCheckpoint)}
        if not wants_last and path not in on_exception:  # that callback implies "last", and its file may be partial
            return path
        if not wants_last:
            with suppress(UnusableCheckpoint, archive.DamagedCheckpoint):
                self._chosen = path, self._read_candidate(path, weights_only)
                return path
        paths = {one for one in on_exception if storage.exists(one)}
        for callback in trainer.checkpoint_callbacks:
            if isinstance(callback, ModelCheckpoint):
                paths |= last_files(callback, trainer)
        self._chosen = read_newest(paths, lambda one: self._read_candidate(one, weights_only))
        return self._chosen and self._chosen[0]

    def _read_candidate(self, path: str, weights_only: bool | None) -> dict[str, Any]:
        checkpoint = self._read(path, weights_only)
        if self._files.trainer.state.fn == TrainerFn.FITTING:
            if "optimizer_states" not in checkpoint:
                raise UnusableCheckpoint(f"{path} holds only weights.")
            if checkpoint.get(STATE_KEY, {}).get("partial"):
                raise UnusableCheckpoint(f"{path} was saved during a failure, without the sharded optimizer state.")
        return checkpoint

    def _read(self, path: Any, weights_only: bool | None) -> dict[str, Any]:
        io = self._files.io
        try:
            if uses_stock(io, "load_checkpoint"):
                checkpoint = archive.load(str(path), weights_only)
            else:
                archive.verify_if_zip(str(path))
                # For a URL, Lightning takes None as leave to unpickle code.
                is_url = weights_only is None and str(path).startswith("http")
                checkpoint = io.load_checkpoint(path, weights_only=True if is_url else weights_only)
        except CheckpointError:
            raise
        except FileNotFoundError as error:
            raise archive.MissingCheckpoint(f"Rank 0 found no checkpoint at {path}: {error}") from error
        except pickle.UnpicklingError as error:
            raise CheckpointError(
                f"Rank 0 did not load {path}: it holds more than tensors and built-in types, so loading could run "
                f"code. If you trust it, pass weights_only=False to fit, validate, test or predict.\n{error}"
            ) from error
        except Exception as error:
            raise CheckpointError(f"Rank 0 could not read the checkpoint {path}: {describe(error)}") from error
        _check_version(checkpoint, path)
        return checkpoint


def _check_version(checkpoint: Any, path: Any) -> None:
    if not isinstance(checkpoint, dict):
        raise CheckpointError(f"{path} holds a {type(checkpoint).__name__}. Pass a Lightning checkpoint.")
    version = checkpoint.get(STATE_KEY, {}).get("version", FORMAT_VERSION)
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise CheckpointError(
            f"Rank 0 refuses the checkpoint {path}: it has format version {version!r}, newer than the version "
            f"{FORMAT_VERSION} that this release reads. Upgrade lightning-coll."
        )

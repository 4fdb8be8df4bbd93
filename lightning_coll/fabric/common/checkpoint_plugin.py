"""Writes, reads and removes one file: with our archive if the ``CheckpointIO`` is Lightning's, or else through it."""

import inspect
import pickle
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning.fabric.plugins import CheckpointIO, TorchCheckpointIO

from lightning_coll.engines.checkpoints import archive, storage
from lightning_coll.engines.checkpoints.format import FORMAT_VERSION, STATE_KEY
from lightning_coll.engines.checkpoints.sharing import describe
from lightning_coll.errors import CheckpointError
from lightning_coll.process.logs import get_logger

log = get_logger(__name__)

_HAS_WEIGHTS_ONLY = "weights_only" in inspect.signature(CheckpointIO.load_checkpoint).parameters


class CheckpointPlugin:
    def __init__(self, given: Callable[[], CheckpointIO], async_kind: type | None = None) -> None:
        """``async_kind`` is the Trainer's ``AsyncCheckpointIO``."""
        self._given, self._async_kind = given, async_kind

    @property
    def is_async(self) -> bool:
        return type(self._given()) is self._async_kind

    @property
    def io(self) -> CheckpointIO:
        """``AsyncCheckpointIO`` is set aside: our own thread does its job, in order and in less memory."""
        io: Any = self._given()
        return io.checkpoint_io if self.is_async and io.checkpoint_io is not None else io

    def is_stock(self, method: str = "save_checkpoint") -> bool:
        """Whether it does this as Lightning's default does, so that we may do it better."""
        return getattr(getattr(self.io, method, None), "__func__", None) is getattr(TorchCheckpointIO, method)

    def save(self, checkpoint: dict[str, Any], path: Any, storage_options: Any) -> None:
        with write_errors(path):
            if self.is_stock() and storage_options is None:
                archive.save(checkpoint, path)
            else:
                self.io.save_checkpoint(checkpoint, path, storage_options=storage_options)

    def remove(self, path: Any) -> None:
        try:
            if self.is_stock() and self.is_stock("remove_checkpoint"):
                storage.remove(str(path))
            else:
                self.io.remove_checkpoint(path)
        except OSError as error:
            log.warning("Rank 0 could not remove the old checkpoint %s: %s", path, error)

    def load(self, path: Any, weights_only: bool | None) -> dict[str, Any]:
        try:
            if self.is_stock("load_checkpoint"):
                checkpoint = archive.load(str(path), weights_only)
            else:
                archive.verify_if_zip(str(path))
                # For a URL, Lightning takes None as leave to unpickle code.
                is_url = weights_only is None and str(path).startswith("http")
                keywords: dict[str, Any] = (
                    {"weights_only": True if is_url else weights_only} if _HAS_WEIGHTS_ONLY else {}
                )
                checkpoint = self.io.load_checkpoint(path, **keywords)
        except CheckpointError:
            raise
        except FileNotFoundError as error:
            raise archive.MissingCheckpoint(f"Rank 0 found no checkpoint at {path}: {error}") from error
        except pickle.UnpicklingError as error:
            raise CheckpointError(
                f"Rank 0 did not load {path}: it holds more than tensors and built-in types, so loading could run "
                f"code. If you trust it, pass weights_only=False to fit, validate, test or predict, or to "
                f"fabric.load.\n{error}"
            ) from error
        except Exception as error:
            raise CheckpointError(f"Rank 0 could not read the checkpoint {path}: {describe(error)}") from error
        _check_version(checkpoint, path)
        return checkpoint


@contextmanager
def write_errors(path: Any) -> Iterator[None]:
    """Name the file and the fix."""
    try:
        yield
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt | SystemExit) and threading.current_thread() is threading.main_thread():
            raise
        fix = " Check the free space and the permissions there." if isinstance(error, OSError) else ""
        raise CheckpointError(
            f"Rank 0 could not write the checkpoint {path}: {describe(error)}. Earlier files are whole.{fix}"
        ) from error


def _check_version(checkpoint: Any, path: Any) -> None:
    if not isinstance(checkpoint, dict):
        raise CheckpointError(f"{path} holds a {type(checkpoint).__name__}. Pass a Lightning checkpoint.")
    version = checkpoint.get(STATE_KEY, {}).get("version", FORMAT_VERSION)
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise CheckpointError(
            f"Rank 0 refuses the checkpoint {path}: it has format version {version!r}, newer than the version "
            f"{FORMAT_VERSION} that this release reads. Upgrade lightning-coll."
        )

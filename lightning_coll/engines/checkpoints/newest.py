"""Picks the checkpoint that ``ckpt_path="last"`` means."""

import glob
import os
import posixpath
from collections.abc import Callable, Iterable
from typing import TypeVar

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from lightning_coll.engines.checkpoints.archive import DamagedCheckpoint, MissingCheckpoint, saved_at
from lightning_coll.errors import CheckpointError
from lightning_coll.local.logs import get_logger

log = get_logger(__name__)

T = TypeVar("T")


class UnusableCheckpoint(CheckpointError):
    """The file is whole, but training cannot go on from it."""


def list_files(folder: str, extension: str, depth: int = 1) -> list[str]:
    """Files and links with this extension, down to ``depth`` levels. Hidden ones are other code's scratch files."""
    fs, name = url_to_fs(folder)
    fs.invalidate_cache()
    patterns = [posixpath.join(glob.escape(name), *"*" * level) + extension for level in range(1, depth + 1)]
    if isinstance(fs, LocalFileSystem):
        return [path for pattern in patterns for path in glob.glob(pattern)]
    paths = [path for pattern in patterns for path in fs.glob(pattern)]
    return [folder.rstrip("/") + path.removeprefix(name) for path in paths if os.path.basename(path)[0] != "."]


def read_newest(paths: Iterable[str], read: Callable[[str], T]) -> tuple[str, T] | None:
    """Return the newest path that ``read`` accepts, with what it read; ``None`` only if there are no paths."""
    refusals = []
    for path in sorted(set(paths), key=lambda path: (saved_at(path), os.path.islink(path), path), reverse=True):
        try:
            return path, read(path)
        except (DamagedCheckpoint, MissingCheckpoint, UnusableCheckpoint) as refusal:
            log.warning('ckpt_path="last" passes over a file. %s', refusal)
            refusals.append(f"  {refusal}\n")
    if refusals:
        raise CheckpointError(
            f'ckpt_path="last" found checkpoints, but none that can be used:\n{"".join(refusals)}'
            "To start afresh, move them away or use another folder."
        )
    return None

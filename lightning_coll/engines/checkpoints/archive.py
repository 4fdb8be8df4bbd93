"""The checkpoint file: torch's own zip archive, verified before it is read."""

import contextlib
import io
import json
import os
import pickle
import re
import struct
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

import torch
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from lightning_coll.engines.checkpoints import quick_pickle
from lightning_coll.engines.checkpoints.format import STATE_KEY
from lightning_coll.engines.checkpoints.storage import CompleteWrites, read_end, write_file
from lightning_coll.errors import CheckpointError

_ZIP_MAGIC = b"PK\x03\x04"
_LEGACY_MAGIC = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)[2:-1]
_CHUNK = 1 << 22
_BUFFER_BYTES = 1 << 18
_RECORD_HEADER = struct.Struct("<4s22xHH")
"""The magic, and the lengths of the name and of the padding that come before the content."""
_DOS_FOLDER = 0x10
_ZIP_END, _ZIP_END_BYTES = b"PK\x05\x06", 22
_MOST_COMMENT_BYTES = 0xFFFF
# The archive's comment. Modification times are too coarse to order files, and copying a folder shuffles them.
_COMMENT = b"%ssaved %020d"
_COMMENT_PATTERN = re.compile(rb"(.*)saved (\d{20})")


class Label(NamedTuple):
    """What can be learnt of a file without loading it."""

    saved_at: float
    """In seconds since the epoch."""
    run: dict[str, Any] | None = None
    is_foreign: bool = False
    """It is whole, and other code wrote it."""


class DamagedCheckpoint(CheckpointError):
    """The file is not what was written."""


class MissingCheckpoint(CheckpointError, FileNotFoundError):
    """There is no such file."""


def save(checkpoint: dict[str, Any], path: str) -> None:
    """Write ``checkpoint`` atomically and durably, with the description of its run repeated in the label."""
    run = run_of(checkpoint)

    def fill(file: IO[bytes]) -> None:
        writes = _CommentWriter(file)
        try:
            torch.save(checkpoint, writes, quick_pickle.if_it_works())  # type: ignore[arg-type]
        finally:
            if writes.error is not None:  # torch reports only that its archive is at an unexpected position
                raise writes.error
        saved_at = checkpoint.get(STATE_KEY, {}).get("saved_at") or time.time_ns()
        writes.finish(_COMMENT % (json.dumps(run).encode() if run else b"", saved_at))

    write_file(path, fill)


def run_of(checkpoint: dict[str, Any]) -> dict[str, Any] | None:
    return checkpoint.get(STATE_KEY, {}).get("run")


def load(path: str, weights_only: bool | None) -> dict[str, Any]:
    """Verify the file and load it to the host. Unless asked, torch unpickles no code."""
    with _open(path) as file:
        if not _verify_zip(file, path) and _LEGACY_MAGIC not in file.read(32):
            raise _damaged(path, "it is not a torch archive")
        file.seek(0)
        try:
            return torch.load(file, map_location="cpu", weights_only=weights_only)
        except RuntimeError as error:
            if str(error).startswith("PytorchStreamReader"):  # it checks header fields that zipfile does not
                raise _damaged(path, str(error).partition(". ")[0]) from error
            raise


def verify_if_zip(path: str) -> None:
    """For files that other code reads: check them if they are at ``path`` and are zip archives."""
    fs, name = url_to_fs(path)
    if isinstance(fs, LocalFileSystem) and fs.isfile(name):
        with _open(path) as file:
            _verify_zip(file, path)


def read_label(path: str) -> Label:
    fs, name = url_to_fs(path)
    try:
        end = read_end(path, _ZIP_END_BYTES + _MOST_COMMENT_BYTES)
    except FileNotFoundError:  # a link to a file that is gone
        return Label(0.0)
    except IsADirectoryError:  # as a sharded strategy or a plugin writes
        return Label(os.path.getmtime(name), is_foreign=True)
    start = end.rfind(_ZIP_END)
    if start >= 0 and (comment := _COMMENT_PATTERN.fullmatch(end[start + _ZIP_END_BYTES :])):
        try:
            return Label(int(comment[2]) / 1e9, json.loads(comment[1]))
        except ValueError:  # format 1 has only the time
            return Label(int(comment[2]) / 1e9)
    try:
        modified = fs.modified(name).timestamp()
    except NotImplementedError:
        modified = 0.0
    return Label(modified, is_foreign=0 <= start == len(end) - _ZIP_END_BYTES)


class _CommentWriter(CompleteWrites):
    """Joins small writes, and holds back the archive's last two bytes, its comment's length, to put one there."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self._held = bytearray()

    def write(self, data: Any) -> None:
        if len(data) >= _BUFFER_BYTES:
            super().write(self._held)
            super().write(data[:-2])
            self._held = bytearray(data[-2:])
            return
        self._held += data
        if len(self._held) >= _BUFFER_BYTES:
            super().write(self._held[:-2])
            self._held = self._held[-2:]

    def finish(self, comment: bytes) -> None:
        assert self._held.endswith(b"\0\0")
        super().write(self._held[:-2] + struct.pack("<H", len(comment)) + comment)


class _WatchedReads:
    """Remembers a read's error, which zipfile and torch would both report as a bad archive."""

    def __init__(self, file: Any) -> None:
        self._file, self.seek, self.tell = file, file.seek, file.tell
        self.errors: list[OSError] = []
        self.read, self.readinto, self.readline = map(self._watched, (file.read, file.readinto, file.readline))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def _watched(self, read: Callable[..., Any]) -> Callable[..., Any]:
        errors = self.errors  # a cycle through ``self`` would keep a remote file's content in memory

        def watched(*args: Any) -> Any:
            try:
                return read(*args)
            except OSError as error:
                errors.append(error)
                raise

        return watched


@contextlib.contextmanager
def _open(path: str) -> Iterator[Any]:
    fs, name = url_to_fs(path)
    try:
        # A remote file is fetched once, not once to verify it and again to load it.
        file = open(name, "rb") if isinstance(fs, LocalFileSystem) else io.BytesIO(fs.cat_file(name))  # noqa: SIM115
    except FileNotFoundError:
        raise MissingCheckpoint(f"Checkpoint file not found: {path}. It must exist where rank 0 runs.") from None
    reads = _WatchedReads(file)
    with file:
        try:
            yield reads
        except Exception:
            if reads.errors:
                raise reads.errors[-1] from None
            raise


def _verify_zip(file: IO[bytes], path: str) -> bool:
    """Check every record against its CRC. Return False if the file does not begin as a zip archive does."""
    is_zip = file.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC
    file.seek(0)
    if not is_zip:
        return False
    try:
        with zipfile.ZipFile(file) as archive:
            file.seek(-len(archive.comment) - 2, os.SEEK_END)
            if struct.unpack("<H", file.read(2))[0] != len(archive.comment):
                raise zipfile.BadZipFile("It does not end where it says")
            has_crcs = any(record.CRC for record in archive.infolist())  # torch can be told to leave them out
            for record in archive.infolist():
                if record.external_attr & _DOS_FOLDER and not record.is_dir():  # torch would leave the tensor unset
                    raise zipfile.BadZipFile(f"Bad attributes for {record.filename!r}")
                if _is_intact(file, record):
                    continue
                with archive.open(record) as content:
                    while has_crcs and content.read(_CHUNK):
                        pass
    except MemoryError:
        raise
    except Exception as error:  # a bad header makes zipfile raise almost anything
        raise _damaged(path, str(error) or type(error).__name__) from error
    return True


def _is_intact(file: IO[bytes], record: zipfile.ZipInfo) -> bool:
    """The check of a small record as torch writes it, in a fraction of zipfile's time. That judges all the others."""
    size = record.file_size
    if record.compress_type != zipfile.ZIP_STORED or record.compress_size != size or size > _CHUNK:
        return False
    file.seek(record.header_offset)
    magic, name_size, padding = _RECORD_HEADER.unpack(file.read(_RECORD_HEADER.size))
    name, content = file.read(name_size + padding)[:name_size], file.read(size)
    return (magic, name, len(content), zlib.crc32(content)) == (_ZIP_MAGIC, record.filename.encode(), size, record.CRC)


def _damaged(path: str, cause: str) -> DamagedCheckpoint:
    return DamagedCheckpoint(
        f"Rank 0 refuses the checkpoint {path}: it is damaged or truncated ({cause}). Use an earlier checkpoint."
    )

"""Atomic, durable writes: a path holds its old content or the whole new one, whenever the process dies."""

import contextlib
import errno
import os
import posixpath
import re
import shutil
import socket
import time
import zlib
from collections.abc import Callable
from typing import IO, Any

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from lightning_coll.local.pid_namespace import pid_namespace

ABANDONED_S = 1800.0
"""A temporary file whose writer cannot be asked about is stale once it has been untouched for this long."""

_TEMPORARY = re.compile(r"\.coll-(?P<host>[0-9a-f]{8})-(?P<pid>\d+)\.tmp")


def absolute(path: str) -> str:
    """``path`` as it is if it is a URL, else independent of the working directory."""
    fs, name = url_to_fs(path)
    return name if isinstance(fs, LocalFileSystem) else path


def exists(path: str) -> bool:
    fs, name = url_to_fs(path)
    return fs.exists(name)


def write_file(path: str, fill: Callable[[IO[bytes]], None]) -> None:
    """Have ``fill`` write a sibling temporary file, make that durable, and rename it to ``path``."""
    fs, target = url_to_fs(path)

    def create(temporary: str) -> None:
        if isinstance(fs, LocalFileSystem):
            with open(temporary, "w+b", buffering=0) as local:
                fill(local)
                os.fsync(local.fileno())
        else:
            with fs.open(temporary, "wb") as remote:
                fill(remote)

    _replace(fs, target, create)


def write_link(path: str, target: str) -> None:
    """Make the local ``path`` a symbolic link to ``target``, or a copy where there are no links."""
    fs, link = url_to_fs(path)
    if link == os.path.abspath(target):
        return
    try:
        _replace(fs, link, lambda temporary: os.symlink(os.path.relpath(target, os.path.dirname(link)), temporary))
    except OSError:
        with open(target, "rb") as source:
            write_file(path, lambda file: shutil.copyfileobj(source, CompleteWrites(file)))


class CompleteWrites:
    """Writes all that it is given, which an unbuffered file need not do, and remembers why it could not."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._pid = os.getpid()
        self.error: Exception | None = None

    def write(self, data: Any) -> None:
        # A loader worker forked during a background write shares the descriptor, and may finalise the writer.
        if os.getpid() != self._pid or self.error is not None:
            return
        rest = memoryview(data).cast("B")
        try:
            while rest:
                rest = rest[self._file.write(rest) :]
        except Exception as error:
            self.error = error
            raise

    def flush(self) -> None:
        pass


def _replace(fs: AbstractFileSystem, target: str, create: Callable[[str], None]) -> None:
    folder = posixpath.dirname(target)
    is_local = isinstance(fs, LocalFileSystem)
    if is_local:
        _make_folder(folder)
    else:
        fs.makedirs(folder, exist_ok=True)
    _remove_stale(fs, folder)
    temporary = posixpath.join(folder, f".coll-{_host()}-{os.getpid()}.tmp")
    try:
        create(temporary)
        if is_local:
            os.replace(temporary, target)
            _sync_folder(folder)
        else:
            fs.mv(temporary, target)
    except BaseException:
        with contextlib.suppress(OSError):
            fs.rm_file(temporary)
        raise


def _make_folder(folder: str) -> None:
    if not os.path.isdir(folder):
        parent = os.path.dirname(folder)
        _make_folder(parent)
        os.makedirs(folder, exist_ok=True)
        _sync_folder(parent)


def _sync_folder(folder: str) -> None:
    """Make a rename in ``folder`` durable, on filesystems that can."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EACCES, errno.EBADF):
            raise


def _remove_stale(fs: AbstractFileSystem, folder: str) -> None:
    """Remove what killed writers left, but not the file of another job that is writing here now."""
    names: list[str] = []
    with contextlib.suppress(OSError):
        names = os.listdir(folder) if isinstance(fs, LocalFileSystem) else fs.ls(folder, detail=False)
    for name in map(posixpath.basename, names):
        if writer := _TEMPORARY.fullmatch(name):
            path = posixpath.join(folder, name)
            with contextlib.suppress(OSError, NotImplementedError):
                has_ended = writer["host"] == _host() and not _is_other_process(int(writer["pid"]))
                if has_ended or time.time() - fs.modified(path).timestamp() > ABANDONED_S:
                    fs.rm_file(path)


def _is_other_process(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        return True
    return pid != os.getpid()  # this process writes one file at a time


def _host() -> str:
    name = f"{socket.gethostname()} {pid_namespace()}"
    return f"{zlib.crc32(name.encode()):08x}"

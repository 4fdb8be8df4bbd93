"""Files on disks, mounts and URLs. A write that dies costs no earlier file, and a failure never reads as absence."""

import contextlib
import errno
import io
import os
import posixpath
import re
import shutil
import socket
import time
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from lightning_coll.process.pid_namespace import pid_namespace

ABANDONED_S = 1800.0
"""A temporary file whose writer cannot be asked about is stale once it has been untouched for this long."""

_TEMPORARY = re.compile(r"\.coll-(?P<host>[0-9a-f]{8})-(?P<pid>\d+)\.tmp")
_ABSENT = (FileNotFoundError, NotADirectoryError)
_without_rename: set[str] = set()
"""Folders that have refused a rename."""

Fill = Callable[[IO[bytes]], None]


def absolute(path: str) -> str:
    """``path`` as it is if it is a URL, else independent of the working directory."""
    fs, name = url_to_fs(path)
    return name if isinstance(fs, LocalFileSystem) else path


def is_within(path: str, folder: str) -> bool:
    return path.startswith(posixpath.join(folder, ""))


def exists(path: str) -> bool:
    """fsspec's own answer is also "no" when the storage fails."""
    fs, name = url_to_fs(path)
    try:
        os.stat(name) if isinstance(fs, LocalFileSystem) else fs.info(name)
    except _ABSENT:
        return False
    return True


def list_folder(folder: str) -> dict[str, bool]:
    """Each name in ``folder``, and whether it is a folder. One that does not exist is empty; other errors raise."""
    fs, name = url_to_fs(folder)
    try:
        if isinstance(fs, LocalFileSystem):
            with os.scandir(name) as entries:
                return {entry.name: entry.is_dir() for entry in entries}
        fs.invalidate_cache()
        kinds = {entry["name"].strip("/"): entry["type"] for entry in fs.ls(name, detail=True)}
    except _ABSENT:
        return {}
    kinds.pop(name.strip("/"), None)  # object stores may list a marker for the folder itself
    return {posixpath.basename(path): kind == "directory" for path, kind in kinds.items()}


def read_end(path: str, size: int) -> bytes:
    """The last ``size`` bytes, or all."""
    fs, name = url_to_fs(path)
    if not isinstance(fs, LocalFileSystem):
        whole = fs.size(name)
        return fs.cat_file(name, start=max(whole - size, 0)) if whole else b""
    with open(name, "rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - size, 0))
        return file.read()


def remove(path: str) -> None:
    """Remove one file if it is there. fsspec's ``rm`` would read its name as a pattern."""
    fs, name = url_to_fs(path)
    with contextlib.suppress(FileNotFoundError):
        try:
            fs.rm_file(name)
        except NotImplementedError:
            fs.rm(name)


def write_file(path: str, fill: Fill) -> None:
    """Have ``fill`` write the content, and give it the name ``path`` once it is whole and durable."""
    fs, target = url_to_fs(path)
    if isinstance(fs, LocalFileSystem):
        _write_local(fs, target, fill)
    elif fs.async_impl or type(fs).mv is AbstractFileSystem.mv:
        # An object store: it renames by copying, but shows an upload only when that is complete.
        content = io.BytesIO()
        fill(content)
        fs.makedirs(posixpath.dirname(target), exist_ok=True)
        fs.pipe_file(target, content.getvalue())
    else:
        fs.makedirs(posixpath.dirname(target), exist_ok=True)
        with _temporary_beside(fs, target) as temporary:
            with fs.open(temporary, "wb") as remote:
                fill(remote)
            fs.mv(temporary, target)


def write_link(path: str, target: str) -> None:
    """Make the local ``path`` a symbolic link to ``target``, or a copy where there are no links."""
    fs, link = url_to_fs(path)
    if link == os.path.abspath(target):
        return
    folder = os.path.dirname(link)
    try:
        _make_folder(folder)
        with _temporary_beside(fs, link) as temporary:
            os.symlink(os.path.relpath(target, folder), temporary)
            os.replace(temporary, link)
        _sync_folder(folder)
    except OSError:
        write_file(path, _copy_of(target))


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


def _write_local(fs: LocalFileSystem, target: str, fill: Fill) -> None:
    folder = os.path.dirname(target)
    _make_folder(folder)
    if folder in _without_rename:
        _write_in_place(target, fill)
    else:
        with _temporary_beside(fs, target) as temporary:
            _create(temporary, fill)
            try:
                os.replace(temporary, target)
            except OSError as error:
                if error.errno not in (errno.ENOSYS, errno.ENOTSUP, errno.EPERM, errno.EXDEV):
                    raise
                _write_in_place(target, _copy_of(temporary))
                _without_rename.add(folder)
                _discard(temporary)
    _sync_folder(folder)


def _write_in_place(target: str, fill: Fill) -> None:
    """For a mount with no rename, as of a bucket. While a file is replaced, a whole spare stands beside it."""
    if not os.path.lexists(target):
        return _create(target, fill)
    spare = "{}-spare{}".format(*os.path.splitext(target))
    _discard(spare)
    _create(spare, fill)
    _discard(target)  # such a mount may allow removing, or overwriting, and need not allow both
    _create(target, _copy_of(spare))
    _discard(spare)


def _create(path: str, fill: Fill) -> None:
    file = open(path, "wb", buffering=0)  # noqa: SIM115  one that cannot be opened is not ours to remove
    try:
        with file:
            fill(file)
            with _if_supported():
                os.fsync(file.fileno())
    except BaseException:
        _discard(path)
        raise


def _copy_of(path: str) -> Fill:
    def fill(file: IO[bytes]) -> None:
        with open(path, "rb") as source:
            shutil.copyfileobj(source, CompleteWrites(file))

    return fill


def _discard(path: str) -> None:
    with contextlib.suppress(OSError):
        os.remove(path)


@contextlib.contextmanager
def _temporary_beside(fs: AbstractFileSystem, target: str) -> Iterator[str]:
    folder = posixpath.dirname(target)
    _remove_stale(fs, folder)
    temporary = posixpath.join(folder, f".coll-{_host()}-{os.getpid()}.tmp")
    try:
        yield temporary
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
    """Make a new name in ``folder`` durable."""
    with _if_supported():
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def _if_supported() -> Iterator[None]:
    try:
        yield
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

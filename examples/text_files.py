"""Reads a text file of any size, a piece at a time."""

import codecs
import fcntl
import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from lightning_coll import ConfigError

BLOCK = 1 << 20


def as_utf8(path: Path, encoding: str | None = None) -> Path:
    """A file with ``path``'s text in UTF-8 with LF line ends: ``path`` itself, or a copy in the cache folder."""
    path = path.absolute()
    if not path.is_file():
        problem = "is not a regular file" if path.exists() else "does not exist"
        raise ConfigError(f"{path} {problem}. Give the path of a text file.")
    try:
        encoding = codecs.lookup(encoding or "utf-8").name
        if not any(text.strip() for text in pieces(path, encoding)):
            raise ConfigError(f"{path} is empty. Give the path of a file with text in it.")
        with path.open("rb") as file:
            is_ready = all(file.read(len(data)) == data for data in map(str.encode, pieces(path, encoding)))
            if is_ready and not file.read(1):
                return path
        return cached(path, encoding, map(str.encode, pieces(path, encoding)))
    except (LookupError, UnicodeError) as error:
        raise ConfigError(
            f"{path} cannot be read as {encoding}: {error}. If it is text, set data.encoding, e.g. to cp1252 or utf-16."
        ) from None


def pieces(path: Path, encoding: str = "utf-8") -> Iterator[str]:
    """The text, with LF line ends and no byte-order marks, cut where a line ends if one does."""
    with path.open(encoding=encoding) as file:
        while text := file.read(BLOCK) + file.readline(BLOCK):
            if "\0" in text:  # UTF-16 with no byte-order mark can pass for UTF-8
                raise UnicodeError("it has NUL characters")
            yield text.replace("\ufeff", "")


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lightning_coll")


def cached(path: Path, how: object, content: Iterable[bytes]) -> Path:
    """A file that holds ``content``, which was made from ``path`` as ``how`` says. It is written once."""
    folder = cache_folder()
    folder.mkdir(parents=True, exist_ok=True)
    status = path.stat()
    identity = repr((str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns, how))
    copy = folder / hashlib.sha256(identity.encode()).hexdigest()[:32]
    with copy.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # one rank writes, and the others find its copy
        if not copy.exists():
            with copy.with_suffix(".partial").open("wb") as file:
                file.writelines(content)
            copy.with_suffix(".partial").replace(copy)
    return copy

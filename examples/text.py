"""Text as windows of UTF-8 bytes. A file is memory-mapped, so all ranks and workers of a host share one copy."""

import codecs
import fcntl
import hashlib
import os
import tempfile
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import charset_normalizer
import lightning.pytorch as pl
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Subset

from lightning_coll import ConfigError, get_logger

BLOCK = 1 << 20


class Windows(Dataset[Tensor]):
    """Runs of ``context + 1`` bytes, each starting at the last byte of the one before."""

    def __init__(self, source: Path | bytes, context: int) -> None:
        self.source, self.context = source, context

    @cached_property
    def data(self) -> np.ndarray:
        if isinstance(self.source, bytes):
            return np.frombuffer(self.source, np.uint8)
        return np.memmap(self.source, np.uint8, "r")

    def __len__(self) -> int:
        return (len(self.data) - 1) // self.context

    def __getitem__(self, index: int) -> Tensor:
        start = range(len(self))[index] * self.context
        return torch.from_numpy(np.array(self.data[start : start + self.context + 1], np.int64))

    def __getstate__(self) -> dict[str, Any]:
        return {"source": self.source, "context": self.context}  # a pickled map would be a copy


class TextData(pl.LightningDataModule):
    """The text at ``path``, or Python's own manual. The last twentieth, up to ``val_windows``, is for validation."""

    def __init__(
        self,
        path: str | Path | None = None,
        encoding: str | None = None,
        context: int = 64,
        batch_size: int = 16,
        val_windows: int = 512,
        num_workers: int = 0,
    ) -> None:
        super().__init__()
        if min(context, batch_size, val_windows) < 1:
            raise ConfigError("context, batch_size and val_windows must be at least 1.")
        self.batch_size, self.num_workers = batch_size, num_workers
        source = manual().encode() if path is None else as_utf8(Path(path).expanduser(), encoding)
        windows = Windows(source, context)
        if len(windows) < 2:
            raise ConfigError(
                f"{path or 'The text'} is too short: it has {len(windows.data)} bytes, and context={context} needs "
                f"{2 * context + 1} to train and validate. Use a longer text or a smaller context."
            )
        split = len(windows) - min(max(len(windows) // 20, 1), val_windows)
        self.train_set, self.val_set = Subset(windows, range(split)), Subset(windows, range(split, len(windows)))

    def train_dataloader(self) -> DataLoader[Tensor]:
        return DataLoader(self.train_set, self.batch_size, shuffle=True, num_workers=self.num_workers)

    def val_dataloader(self) -> DataLoader[Tensor]:
        return DataLoader(self.val_set, self.batch_size, num_workers=self.num_workers)


def manual() -> str:
    """Real text that every Python installation has."""
    return "\n".join(dict.fromkeys(topics.values()))


def as_utf8(path: Path, encoding: str | None = None) -> Path:
    """A file with ``path``'s text in UTF-8 with LF line ends: ``path`` itself, or a copy kept in the temp folder."""
    if not path.is_file():
        problem = "is not a regular file" if path.exists() else "does not exist"
        raise ConfigError(f"{path.absolute()} {problem}. Give the path of a text file.")
    try:
        encoding = codecs.lookup(encoding or _guess_encoding(path)).name
        if not any(text.strip() for text in _decoded(path, encoding)):
            raise ConfigError(f"{path} is empty. Give the path of a file with text in it.")
        with path.open("rb") as file:
            if all(
                file.read(len(data)) == data for data in map(str.encode, _decoded(path, encoding))
            ) and not file.read(1):
                return path.absolute()
        get_logger(__name__).info("Reading %s as %s. If that is wrong, set data.encoding.", path, encoding)
        return _converted(path, encoding)
    except (LookupError, UnicodeError) as error:
        raise ConfigError(f"{path} cannot be read as {encoding}: {error}. Set data.encoding, e.g. to cp1252.") from None


def _guess_encoding(path: Path) -> str:
    with path.open("rb") as file:
        blocks = iter(partial(file.read, BLOCK), b"")
        sample = next((block for block in blocks if not block.isascii() or b"\0" in block), b"")
        if b"\0" not in sample:
            sample += file.readline(BLOCK)  # end on a whole character
    match = charset_normalizer.from_bytes(sample).best()
    if match is None:
        raise ConfigError(f"{path} does not look like text. Unpack or export it first, or set data.encoding.")
    return match.encoding


def _decoded(path: Path, encoding: str) -> Iterator[str]:
    with path.open(encoding=encoding) as file:
        for text in iter(partial(file.read, BLOCK), ""):
            yield text.replace("\ufeff", "")


def _converted(path: Path, encoding: str) -> Path:
    folder = Path(tempfile.gettempdir(), f"lightning_coll-text-{os.getuid()}")
    folder.mkdir(0o700, exist_ok=True)
    status = path.stat()
    identity = repr((str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns, encoding))
    copy = folder / hashlib.sha256(identity.encode()).hexdigest()[:32]
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # one rank converts, and the others find its copy
        if not copy.exists():
            with (folder / "partial").open("w", encoding="utf-8") as file:
                file.writelines(_decoded(path, encoding))
            (folder / "partial").replace(copy)
    return copy

"""Text as windows of tokens. A file is memory-mapped, so all ranks and workers of a host share one copy."""

from functools import cached_property
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import lightning.pytorch as pl
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Subset

from lightning_coll import ConfigError
from lightning_coll.examples.text_files import as_utf8


class Windows(Dataset[Tensor]):
    """Runs of ``context + 1`` tokens, each starting at the last token of the one before."""

    def __init__(self, source: Path | bytes, context: int, dtype: str = "uint8") -> None:
        self.source, self.context, self.dtype = source, context, dtype

    @cached_property
    def data(self) -> np.ndarray:
        if isinstance(self.source, bytes):
            return np.frombuffer(self.source, self.dtype)
        return np.memmap(self.source, self.dtype, "r")

    def __len__(self) -> int:
        return (len(self.data) - 1) // self.context

    def __getitem__(self, index: int) -> Tensor:
        start = range(len(self))[index] * self.context
        return torch.from_numpy(np.array(self.data[start : start + self.context + 1], np.int64))

    def __getstate__(self) -> dict[str, Any]:
        return {"source": self.source, "context": self.context, "dtype": self.dtype}  # a pickled map would be a copy

    def split(self, val_windows: int, name: object) -> tuple[Dataset[Tensor], Dataset[Tensor]]:
        """Training and validation sets. The last twentieth, up to ``val_windows``, is for validation."""
        if min(self.context, val_windows) < 1:
            raise ConfigError("context and val_windows must be at least 1.")
        if len(self) < 2:
            unit = "bytes" if self.dtype == "uint8" else "tokens"
            raise ConfigError(
                f"{name or 'The text'} is too short: it has {len(self.data)} {unit}, and context={self.context} needs "
                f"{2 * self.context + 1} to train and validate. Use a longer text or a smaller context."
            )
        cut = len(self) - min(max(len(self) // 20, 1), val_windows)
        return Subset(self, range(cut)), Subset(self, range(cut, len(self)))


class TextData(pl.LightningDataModule):
    """The text at ``path``, or Python's own manual, as UTF-8 bytes."""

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
        if batch_size < 1 or num_workers < 0:
            raise ConfigError("batch_size must be at least 1, and num_workers at least 0.")
        self.batch_size, self.num_workers = batch_size, num_workers
        source = manual().encode() if path is None else as_utf8(Path(path).expanduser(), encoding)
        self.train_set, self.val_set = Windows(source, context).split(val_windows, path)

    def train_dataloader(self) -> DataLoader[Tensor]:
        return DataLoader(self.train_set, self.batch_size, shuffle=True, num_workers=self.num_workers)

    def val_dataloader(self) -> DataLoader[Tensor]:
        return DataLoader(self.val_set, self.batch_size, num_workers=self.num_workers)


def manual() -> str:
    """Real text that every Python installation has."""
    return "\n".join(dict.fromkeys(topics.values()))

"""Text as a stream of packed documents. Batches differ in their tokens, and ranks in their number of batches."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import lightning.pytorch as pl
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from lightning_coll import ConfigError
from lightning_coll.examples.text import manual
from lightning_coll.examples.text_files import as_utf8

PADDING = -100
"""The target where a row has no token. ``cross_entropy`` ignores it."""

_PARAGRAPH = re.compile(rb"(?s).+?(?:\n\n+|\Z)")


def read_documents(source: Path | bytes, start: int, stop: int) -> list[bytes]:
    """The paragraphs in a range of bytes."""
    if isinstance(source, bytes):
        return _PARAGRAPH.findall(source[start:stop])
    with source.open("rb") as file:
        file.seek(start)
        return _PARAGRAPH.findall(file.read(stop - start))


def pack(documents: Iterable[bytes], context: int) -> Iterator[Tensor]:
    """Rows of shape ``(3, context)``: inputs, targets and positions. Only a document longer than a row is cut."""
    row: list[tuple[int, int, int]] = []
    for document in documents:
        for start in range(0, len(document) - 1, context):
            piece = document[start : start + context + 1]
            if len(row) + len(piece) - 1 > context:
                yield _padded(row, context)
                row = []
            row += zip(piece, piece[1:], range(context), strict=False)
    if row:
        yield _padded(row, context)


def _padded(row: list[tuple[int, int, int]], context: int) -> Tensor:
    return torch.tensor(row + [(0, PADDING, 0)] * (context - len(row))).T


class DocumentStream(IterableDataset[Tensor]):
    """Deals whole shards to the ranks and their workers, as one would deal the files of a large corpus."""

    def __init__(self, source: Path | bytes, size: int, shard_bytes: int, context: int, rank: int, world: int) -> None:
        self.source, self.size, self.shard_bytes, self.context = source, size, shard_bytes, context
        self.rank, self.world = rank, world

    def __iter__(self) -> Iterator[Tensor]:
        # At this point all ranks and workers draw alike.
        generator = torch.Generator().manual_seed(int(torch.randint(2**62, ())))
        starts = self.shard_bytes * torch.randperm(-(-self.size // self.shard_bytes), generator=generator)
        own, worker = starts.tolist()[self.rank :: self.world], get_worker_info()
        for start in own[worker.id :: worker.num_workers] if worker else own:
            documents = read_documents(self.source, start, min(start + self.shard_bytes, self.size))
            order = torch.randperm(len(documents), generator=generator).tolist()
            yield from pack([documents[i] for i in order], self.context)


class DocumentData(pl.LightningDataModule):
    """The paragraphs of the text at ``path``, or of Python's own manual. The last twentieth is for validation."""

    def __init__(
        self,
        path: str | Path | None = None,
        encoding: str | None = None,
        context: int = 64,
        batch_size: int = 8,
        shard_bytes: int = 2**14,
        val_bytes: int = 2**15,
        num_workers: int = 0,
    ) -> None:
        super().__init__()
        if min(context, batch_size, shard_bytes - 1, val_bytes - 1) < 1 or num_workers < 0:
            raise ConfigError("context and batch_size must be at least 1, sizes in bytes 2, and num_workers 0.")
        self.context, self.batch_size, self.shard_bytes, self.num_workers = (
            context,
            batch_size,
            shard_bytes,
            num_workers,
        )
        self.source = manual().encode() if path is None else as_utf8(Path(path).expanduser(), encoding)
        size = len(self.source) if isinstance(self.source, bytes) else self.source.stat().st_size
        self.train_bytes = size - min(size // 20, val_bytes)
        self.val_set = list(pack(read_documents(self.source, self.train_bytes, size), context))
        if not self.val_set:
            raise ConfigError(f"{path} is too short: its {size} bytes leave none to validate on. Use a longer text.")

    def train_dataloader(self) -> DataLoader[Tensor]:
        rank, world = (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)
        stream = DocumentStream(self.source, self.train_bytes, self.shard_bytes, self.context, rank, world)
        return DataLoader(stream, self.batch_size, num_workers=self.num_workers)

    def val_dataloader(self) -> DataLoader[Tensor]:
        return DataLoader(self.val_set, self.batch_size)  # type: ignore[arg-type]

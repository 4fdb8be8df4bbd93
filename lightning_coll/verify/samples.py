"""Reads an epoch of the user's data under a module that does nothing, and notes what each sample looks like."""

import hashlib
import os
import pickle
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, is_dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data._utils.fetch import _MapDatasetFetcher

from lightning_coll.engines.data import order
from lightning_coll.engines.data.loader_copy import index_sampler
from lightning_coll.engines.parallel.digest import tree_digest
from lightning_coll.verify.job import Job, Place, Subject
from lightning_coll.verify.launch import Link
from lightning_coll.verify.recording import stands_in

_MOST_BATCHES, _MOST_SAMPLES, _MOST_S = 1000, 200_000, 6
"""Of all ranks together. Of a longer epoch, only the start is read."""


@dataclass
class Samples:
    fields: dict[str, list[bytes]] = field(default_factory=dict)
    """For each part of a batch, such as the labels, a hash for each sample."""
    batches: list[str] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    indices: list[int] = field(default_factory=list)
    """Into a map-style dataset."""
    most_indices: int = 1
    """In one batch."""
    is_whole: bool = True
    # Of the loader
    loaders: int = 1
    dataset_size: int | None = None
    is_stream: bool = True
    workers: int = 0
    drops_last: bool = False
    has_own_batches: bool = False
    """Whether a batch sampler of the user's makes them."""
    has_replacement: bool = False
    is_sharded: bool = False
    """By its sampler."""
    is_dealt: bool = True
    """Whether the Trainer may share it among the ranks."""
    sampler: str = ""


def read_samples(job: Job, place: Place, without_workers: bool, link: Link) -> Samples:
    subject = Subject(job, place, link)
    reader = subject.make(Reader, "LightningModule", subject, 1 / place.world, without_workers)
    arguments: dict[str, Any] = {"accelerator": "cpu", "precision": "32-true", "plugins": None, "callbacks": []}
    arguments |= {"max_epochs": 1, "max_steps": -1, "limit_val_batches": 0, "gradient_clip_val": None}
    if place.port is not None:
        plain = {"master_weights": False, "loss_weight_key": None, "process_group_backend": "gloo"}
        arguments["strategy"] = subject.strategy(**plain, ddp_kwargs=None)
    trainer = subject.trainer(**arguments)
    subject.module.trainer = trainer
    if subject.datamodule is not None:
        subject.datamodule.trainer = trainer
    log = link.value.with_suffix(".indices")
    _log_indices(log)
    link.has_started = True
    trainer.fit(reader)
    samples = reader.samples
    samples.is_dealt = subject.arguments.get("use_distributed_sampler", True)
    fetched = list(_read_log(log)) if samples.loaders == 1 and not samples.is_stream else []
    samples.indices = [index for batch in fetched for index in batch] if len(fetched) >= len(samples.sizes) else []
    samples.most_indices = max(map(len, fetched), default=1)
    return samples


def _log_indices(file: Path) -> None:
    """Also in the loader's workers, which are forks of this process."""
    fetch, descriptor = _MapDatasetFetcher.fetch, os.open(file, os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def logged(fetcher: Any, index: Any) -> Any:
        indices = index.tolist() if isinstance(index, Tensor | np.ndarray) else index
        indices = indices if isinstance(indices, list) else [indices]
        if all(isinstance(each, Integral) for each in indices):
            os.write(descriptor, pickle.dumps(list(map(int, indices))))
        return fetch(fetcher, index)

    _MapDatasetFetcher.fetch = logged  # type: ignore[method-assign]


def _read_log(file: Path) -> Iterator[list[int]]:
    with file.open("rb") as log, suppress(EOFError, pickle.UnpicklingError):
        while True:
            yield pickle.load(log)


class Reader:
    """A LightningModule with the user's data. It reads ``share`` of the most that is read."""

    trainer: Any

    def __init__(self, subject: Subject, share: float, without_workers: bool) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.samples = Samples()
        self._subject, self._share, self._without_workers = subject, share, without_workers
        self._owners = [owner for owner in (subject.datamodule, subject.module) if owner is not None]
        self._count, self._start = 0, 0.0

    def __getattr__(self, name: str) -> Any:
        """For a data module that looks at ``trainer.lightning_module``."""
        try:
            return super().__getattr__(name)  # type: ignore[misc]
        except AttributeError:
            if name.startswith("_") or "_subject" not in vars(self):
                raise
            return getattr(self._subject.module, name)

    def prepare_data(self) -> None:
        for owner in self._owners:
            owner.prepare_data()

    def setup(self, stage: str) -> None:
        for owner in self._owners:
            owner.setup(stage=stage)

    def train_dataloader(self) -> Any:
        subject, samples = self._subject, self.samples
        given = subject.data_owner.train_dataloader() if subject.loader is None else subject.loader
        parts = getattr(given, "flattened", None) or tree_leaves(given)
        loaders = [part for part in parts if isinstance(part, DataLoader)]
        samples.loaders = len(parts)
        for loader in loaders:
            samples.workers = max(samples.workers, loader.num_workers)
            if self._without_workers:
                loader.num_workers = loader.timeout = 0
            if not isinstance(loader.dataset, IterableDataset):
                links = order.chain(index_sampler(loader))
                samples.is_stream, samples.dataset_size = False, order.length_of(loader.dataset)
                samples.has_own_batches |= not order.is_plain_batcher(loader.batch_sampler)
                samples.has_replacement |= any(getattr(link, "replacement", False) for link in links)
                samples.drops_last |= any(getattr(link, "drop_last", False) for link in links)
                samples.is_sharded, samples.sampler = order.is_sharded(links[0]), type(links[-1]).__name__
            samples.drops_last |= loader.drop_last
        return given

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD([self.weight])

    def transfer_batch_to_device(self, batch: Any, device: Any, dataloader_idx: int) -> Any:
        return batch

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        self._subject.link.note_progress()
        samples, self._start = self.samples, self._start or time.monotonic()
        if not stands_in(self.trainer):
            fields = dict(_fields(batch, ""))
            counts = [len(rows) for rows in fields.values()]
            samples.sizes.append(size := max(counts, key=counts.count, default=0))
            samples.batches.append(tree_digest(fields))
            self._count += size
            for name, rows in fields.items():
                samples.fields.setdefault(name, []).extend(rows)
        is_enough = batch_idx + 1 >= _MOST_BATCHES * self._share or self._count >= _MOST_SAMPLES * self._share
        is_enough |= time.monotonic() - self._start > _MOST_S
        if self.trainer.strategy.reduce_boolean_decision(is_enough, all=False) and not self.trainer.is_last_batch:
            self.trainer.should_stop, samples.is_whole = True, False
        return self.weight * 0


def _fields(node: Any, path: str) -> Iterator[tuple[str, list[bytes]]]:
    """Each tensor, array or list whose first dimension may count samples."""
    if isinstance(node, Tensor | np.ndarray):
        if isinstance(node, np.ndarray) or (node.layout == torch.strided and not node.is_nested):
            yield path, [_hash(row) for row in (node if node.ndim else [node])]
    elif isinstance(node, Mapping) or (is_dataclass(node) and hasattr(node, "__dict__")):
        for key, value in (node if isinstance(node, Mapping) else vars(node)).items():
            yield from _fields(value, f"{path}/{key}")
    elif isinstance(node, list | tuple) and node:
        if all(isinstance(item, str | bytes | int | float) for item in node):
            yield path, list(map(_hash, node))
        else:
            for number, item in enumerate(node):
                yield from _fields(item, f"{path}/{number}")


def _hash(row: Any) -> bytes:
    if isinstance(row, Tensor):
        row = row.detach().cpu().reshape(-1).contiguous().as_strided((row.numel(),), (1,)).view(torch.uint8).numpy()
    data = row.tobytes() if isinstance(row, np.ndarray) and row.dtype != object else repr(row).encode()
    return hashlib.blake2b(data, digest_size=8).digest()

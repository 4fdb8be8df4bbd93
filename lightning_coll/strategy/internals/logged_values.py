"""Lightning's store of logged values, with the reduction over ranks taken out of ``self.log`` and given to us."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import fields
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.connectors.logger_connector.result import (
    _Metadata,
    _ResultCollection,
    _ResultMetric,
    _Sync,
)
from lightning.pytorch.utilities.data import _extract_batch_size
from torch import Tensor
from torchmetrics import Metric

from lightning_coll.engines.evaluation.by_name import Entry, Label
from lightning_coll.errors import RankMismatchError
from lightning_coll.local.call_site import outwards, user_line, user_line_among
from lightning_coll.strategy.internals.evaluation_loops import evaluation_loops
from lightning_coll.strategy.internals.metric_states import forget_result
from lightning_coll.strategy.patches import Patches

_METRIC = "torchmetrics object"
_STEP, _EPOCH = "step:", "epoch:"
_PEERS = "from other ranks:"
_BELOW_THE_READER = ("lightning_coll.strategy", "lightning.pytorch.trainer", "torch._dynamo")
_LEAVES = 4096
"""How far to search a batch for a tensor. Each element of a NumPy array is a leaf."""


def stores(trainer: Trainer) -> list[_ResultCollection]:
    """One store for each loop that can log."""
    return [trainer.fit_loop.epoch_loop._results, *(loop._results for loop in evaluation_loops(trainer))]


def active_store(trainer: Trainer) -> _ResultCollection | None:
    return trainer._results


def unsynced_totals(trainer: Trainer) -> dict[str, Tensor]:
    """At the end of an evaluation loader: the values that callbacks get from this rank alone, though meant for all."""
    totals: dict[str, Tensor] = {}
    store = trainer._results
    assert store is not None
    for _, logged in store.valid_items():
        meta = logged.meta
        if logged.is_tensor and meta.on_epoch and not (meta.sync.should or meta.sync.rank_zero_only):
            totals |= dict.fromkeys(store._forked_name(logged, on_step=False), logged.compute().detach().cpu())
    return totals


def reading_line() -> str | None:
    """During ``on_early_read``: the line that asked the Trainer for its metrics, unless it is a library's."""
    for frame, line in outwards(sys._getframe()):
        if not frame.f_globals.get("__name__", "").startswith(_BELOW_THE_READER):
            return user_line_among([(frame, line)])
    return None


class Ledger:
    """Notes what this rank has logged into one store for all ranks to reduce, and writes the results back.

    Lightning still accumulates each rank's own totals, and names and routes the results.
    """

    def __init__(self, trainer: Trainer, store: _ResultCollection) -> None:
        self.store = store
        self._trainer = trainer
        self._labels: dict[str, Label] = {}
        self._steps: dict[str, Entry] = {}
        self._changed: set[str] = set()
        self._last_key = ""

    def attach(
        self, patches: Patches, on_step_value: Callable[[str], None], on_early_read: Callable[[bool], None]
    ) -> None:
        """``on_step_value`` gets the hook's name. ``on_early_read(on_step)`` runs before unreduced values are read."""

        def log(original: Callable[..., None], fx: str, name: str, value: Any, **options: Any) -> None:
            is_ours = _is_ours(value, options)
            if is_ours:
                options["sync_dist_fn"] = _Sync.no_op
            original(fx, name, value, **options)
            if is_ours and self._note(self._last_key, options.get("batch_size")):
                on_step_value(fx)

        def update_metrics(original: Callable[..., None], key: str, *args: Any) -> None:
            self._last_key = key
            original(key, *args)

        def metrics(original: Callable[[bool], Any], on_step: bool) -> Any:
            if any(not self.store[key].has_reset for key in (self._steps if on_step else self._changed)):
                on_early_read(on_step)
            return original(on_step)

        patches.wrap(self.store, "log", torch.compiler.disable(log))
        patches.wrap(self.store, "update_metrics", update_metrics)
        patches.wrap(self.store, "metrics", torch.compiler.disable(metrics))

    def detach(self) -> None:
        """Remove the other ranks' keys: the store serves the Trainer's next run too, perhaps with another module."""
        for key in [key for key in self.store if key.startswith(_PEERS)]:
            del self.store[key]

    def step_entries(self) -> list[Entry]:
        return [entry for key, entry in self._steps.items() if not self.store[key].has_reset]

    def epoch_entries(self, with_objects: bool) -> tuple[list[Entry], bool]:
        """This rank's totals, and whether any is new. A torchmetrics object is listed only if it is."""
        entries, news = [], False
        for key, label in self._labels.items():
            logged = self.store[key]
            if logged.has_reset or not logged.update_called or not logged.meta.on_epoch:
                continue
            label = label._replace(key=_EPOCH + key)
            if label.op == "mean":
                count = logged.cumulated_batch_size
                entries.append(Entry(label, logged.value.double() / count, count))
            elif logged.is_tensor:
                entries.append(Entry(label, logged.value))
            elif with_objects and key in self._changed:
                entries.append(Entry(label))
            else:
                continue
            news |= key in self._changed
        return entries, news

    def publish(self, results: Iterable[tuple[Label, Tensor | None]]) -> None:
        """Make the reduced values the ones that Lightning hands to callbacks, loggers and the progress bar."""
        for label, value in results:
            key = label.key.partition(":")[2]
            logged = self._slot(key, label)
            logged.has_reset = False
            if label.key.startswith(_STEP):
                logged._forward_cache = value
                self._steps.pop(key, None)
                continue
            if value is None:  # torchmetrics communicates here, and all ranks come in the same order
                forget_result(logged.value)
                value = logged.value.compute()
            logged._computed = value  # type: ignore[assignment]
            self._changed.discard(key)

    def _note(self, key: str, batch_size: Any) -> bool:
        """Record that ``key`` was just logged, and return whether it has a value for this step."""
        logged = self.store[key]
        meta = logged.meta
        self.store.pop(_PEERS + key, None)
        if key not in self._labels:
            details = {field.name: getattr(meta, field.name) for field in fields(meta) if field.name != "_sync"}
            details["reduce_fx"] = op = meta.reduce_fx.__name__
            dtype = logged.value.dtype if logged.is_tensor else torch.float32
            origin = f"self.log({meta.name!r}) at {user_line() or meta.fx}"
            self._labels[key] = Label(op if logged.is_tensor else _METRIC, key, dtype, origin, details)
        if meta.on_epoch:
            self._changed.add(key)
        if not (meta.on_step and logged.is_tensor):
            return False
        label = self._labels[key]._replace(key=_STEP + key)
        weight = self._batch_size() if batch_size is None else batch_size
        self._steps[key] = Entry(label, logged._forward_cache, weight)
        return True

    def _batch_size(self) -> int:
        """Lightning looks for it only when an epoch's mean needs it, and complains if it is unclear."""
        sizes = islice(_extract_batch_size(self.store.batch), _LEAVES)  # type: ignore[arg-type]
        try:
            return next((size for size in sizes if size is not None), 1)
        except RecursionError:
            return 1

    def _slot(self, key: str, label: Label) -> _ResultMetric:
        # Lightning resets a hook's tensors when this rank first logs in it, which may be after the others have.
        if key in self._labels and not (self.store[key].is_tensor and self.store[key].has_reset):
            return self.store[key]
        if _PEERS + key not in self.store:
            meta = _Metadata(**label.details | {"fx": _PEERS})
            meta.sync = _Sync(_should=True)
            slot = _ResultMetric(meta, is_tensor=label.op != _METRIC)
            if not slot.is_tensor:
                slot.value = self._find_metric(meta.metric_attribute or "", label)
            self.store[_PEERS + key] = slot
        return self.store[_PEERS + key]

    def _find_metric(self, attribute: str, label: Label) -> Any:
        found = dict(self._trainer.lightning_module.named_modules()).get(attribute)
        if not isinstance(found, Metric):
            raise RankMismatchError(
                f"Another rank called {label.origin} with the metric {attribute!r}, which rank "
                f"{self._trainer.global_rank} does not have. Create it on every rank, in the module's __init__."
            )
        return found


def _is_ours(value: Any, options: dict[str, Any]) -> bool:
    """Whether the value is reduced over all ranks. A subgroup's values take Lightning's path."""
    if isinstance(value, Metric):
        return value.sync_on_compute and value.process_group is None and not options.get("rank_zero_only")
    whole_world = options.get("sync_dist_group") in (None, dist.group.WORLD)
    return bool(options.get("sync_dist")) and whole_world and not options.get("rank_zero_only")

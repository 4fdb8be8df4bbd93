"""What one loop has logged, with the reduction over ranks taken out of ``self.log`` and done by name."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from torch import Tensor
from torchmetrics import Metric

from lightning_coll.comm.groups import Group
from lightning_coll.engines.metrics.by_name import Entry, Label, reduce_alike, reduce_by_name
from lightning_coll.engines.metrics.metric_states import forget_result
from lightning_coll.engines.metrics.sharding import BatchStatus
from lightning_coll.errors import RankMismatchError
from lightning_coll.process.call_site import user_line
from lightning_coll.process.logs import get_logger
from lightning_coll.process.versions import metric_state
from lightning_coll.strategy import lightning_names as names

log = get_logger(__name__)

_METRIC = "torchmetrics object"
_STEP, _EPOCH = "step:", "epoch:"
_PEERS = "from other ranks:"
_SUMMARIES = "the end of an evaluation loader"
_LEAVES = 4096
"""How far to search a batch for a tensor. Each element of a NumPy array is a leaf."""


class LoggedValues:
    """Lightning's ``results`` still accumulate each rank's own totals, and name and route the reduced values."""

    def __init__(
        self, trainer: Trainer, results: Any, group: Callable[[], Group], on_unsynced: Callable[..., None]
    ) -> None:
        """``on_unsynced(results, logged, weight)`` is told of the values that are not for all ranks to reduce."""
        self._trainer, self._results, self._group, self._on_unsynced = trainer, results, group, on_unsynced
        self._labels: dict[str, Label] = {}
        self._steps: dict[str, Entry] = {}
        self._changed: set[str] = set()
        self._held: list[Entry] = []
        self._first_step: int | None = None
        self._first_batch: dict[tuple[str, str], int] = {}  # of the loader, in which a hook logged a name that counted
        self._summaries: dict[tuple[tuple[str, str], int], Callable[[], object]] = {}

    def close(self) -> None:
        """Remove the other ranks' keys: the results serve the Trainer's next run too, perhaps with another module."""
        for key in [key for key in self._results if key.startswith(_PEERS)]:
            del self._results[key]

    # Logging

    def log(self, stock: Callable, batch: BatchStatus, fx: str, name: str, value: Any, options: dict[str, Any]) -> bool:
        """Log as much as ``batch`` counts. Return whether that leaves a value of the step to reduce."""
        key, add = (fx, name), partial(self._add, stock, fx, name, options)
        in_subgroup = options.get("sync_dist") and not (_is_synced(value, options) or options.get("rank_zero_only"))
        if batch.number < 0 or not isinstance(value, Tensor) or in_subgroup:
            return add(value, batch.is_repeat)
        if batch.is_doubled or batch.is_repeat:
            options["batch_size"] = self._weight(options)
        if batch.is_doubled:
            options["batch_size"] = (options["batch_size"] + 1) // 2
            value = value / 2 if names.Metadata(fx, name, reduce_fx=options["reduce_fx"]).is_sum_reduction else value
        if batch.is_repeat:
            if batch.follows_counted and key not in self._first_batch:
                self._summaries[key, batch.number] = partial(add, value)
        elif batch.is_cut_to_one and key in self._first_batch and value.isnan().any():
            _warn_of_nan(name)
        else:
            self._first_batch.setdefault(key, batch.number)
            return add(value)
        return False

    def _add(self, stock: Callable, fx: str, name: str, options: dict, value: Any, is_repeat: bool = False) -> bool:
        results, is_synced = self._results, _is_synced(value, options)
        loader = results.dataloader_idx if options.get("add_dataloader_idx", True) else None
        key = f"{fx}.{name}" if loader is None else f"{fx}.{name}.{loader}"  # as Lightning makes it
        # A subgroup's members must all make the call. If this one has no total yet, its repeat has to serve.
        earlier = results.get(key)
        has_total = is_repeat and earlier is not None and earlier.meta.on_epoch and earlier.update_called
        totals = metric_state(earlier) if has_total else {}
        if is_synced:
            options["sync_dist_fn"] = names.Sync.no_op
        _log_in_place(earlier, value, partial(stock, fx, name, value, **options))
        logged, meta = results[key], results[key].meta
        vars(logged).update(totals)
        if not is_synced:
            self._on_unsynced(results, logged, partial(self._weight, options))
            return False
        results.pop(_PEERS + key, None)
        if key not in self._labels:
            details = {field: setting for field, setting in vars(meta).items() if not field.startswith("_")}
            details["reduce_fx"] = op = meta.reduce_fx.__name__
            dtype = logged.value.dtype if logged.is_tensor else torch.float32
            origin = f"self.log({name!r}) at {user_line() or meta.fx}"
            self._labels[key] = Label(op if logged.is_tensor else _METRIC, key, dtype, origin, details)
        if meta.on_epoch:
            self._changed.add(key)
        if has_step_value := meta.on_step and logged.is_tensor:
            label = self._labels[key]._replace(key=_STEP + key)
            self._steps[key] = Entry(label, names.step_value(logged), self._weight(options))
        return has_step_value

    def _weight(self, options: dict[str, Any]) -> Any:
        """Lightning looks for the batch's size only when an epoch's mean needs it, and complains if it is unclear."""
        if options.get("batch_size") is not None:
            return options["batch_size"]
        sizes = islice(names.batch_sizes(self._results.batch), _LEAVES)
        try:
            return next((size for size in sizes if size is not None), 1)
        except RecursionError:
            return 1

    def unreduced(self, on_step: bool) -> list[Label]:
        """What a reader would now get as this rank alone has it."""
        keys = self._steps if on_step else self._changed
        return [self._labels[key] for key in keys if not self._results[key].has_reset]

    # Reducing

    def steps(self) -> list[Entry]:
        """The step's values that have yet to be reduced."""
        return [entry for key, entry in self._steps.items() if not self._results[key].has_reset]

    def step_names(self) -> list[str]:
        """What loggers and the progress bar call those."""
        return [names.forked_name(self._results, self._results[key], on_step=True)[1] for key in self._steps]

    def reduce_alike(self, place: str, steps: Sequence[Entry]) -> None:
        """Reduce ``steps``, of which all ranks know that they hold the same keys."""
        for label, value in reduce_alike(self._group(), steps, _shown(place, steps)):
            self._publish(label, value)

    def reduce(self, place: str, totals: bool = False, objects: bool = False, arrived: bool = True) -> bool:
        """Reduce the step's values, and perhaps the epoch's totals and torchmetrics objects. See `reduce_by_name`."""
        steps = self.steps()
        entries, news = [], bool(steps)
        for key, label in self._labels.items() if totals else ():
            logged, is_new = self._results[key], key in self._changed
            has_total = logged.meta.on_epoch and logged.update_called and not logged.has_reset
            if has_total and (logged.is_tensor or (objects and is_new)):
                entries.append(Entry(label._replace(key=_EPOCH + key), *epoch_total(logged)))
                news |= is_new
        entries += steps
        reduced, all_arrived = reduce_by_name(self._group(), entries, _shown(place, entries, news), news, arrived)
        for label, value in reduced:
            logged = self._publish(label, value)
            if totals and self._results.training and label.key.startswith(_STEP):
                self._publish_after_batch(logged, value)
        return all_arrived

    def _publish(self, label: Label, value: Tensor | None) -> Any:
        """Make this the value that Lightning hands to callbacks, loggers and the progress bar. Returns its holder."""
        key = label.key.partition(":")[2]
        # Lightning resets a hook's tensors when this rank first logs in it, which may be after the others have.
        is_own = key in self._labels and not (self._results[key].is_tensor and self._results[key].has_reset)
        logged = self._results[key] if is_own else self._peers_result(_PEERS + key, label)
        logged.has_reset = False
        if label.key.startswith(_STEP):
            names.step_value.set(logged, value)
            self._steps.pop(key, None)
            return logged
        if value is None:  # torchmetrics communicates here, and all ranks come in the same order
            forget_result(logged.value)
            value = logged.value.compute()
        names.epoch_value.set(logged, value)
        self._changed.discard(key)
        return logged

    def _publish_after_batch(self, logged: Any, value: Tensor) -> None:
        """Lightning has taken the batch's values already, and would keep this rank's own."""
        keys = names.forked_name(self._results, logged, on_step=True)
        names.callback_metrics(self._trainer).update(dict.fromkeys(keys, value))
        if logged.meta.logger:
            names.logged_metrics(self._trainer)[keys[1]] = value

    def _peers_result(self, key: str, label: Label) -> Any:
        if key not in self._results:
            meta = names.Metadata(**label.details | {"fx": _PEERS})
            meta.sync = names.Sync()
            meta.sync.should = True
            logged: Any = names.Result(meta, is_tensor=label.op != _METRIC)
            if not logged.is_tensor:
                attribute = meta.metric_attribute or ""
                logged.value = dict(self._trainer.lightning_module.named_modules()).get(attribute)
                if not isinstance(logged.value, Metric):
                    raise RankMismatchError(
                        f"Another rank called {label.origin} with the metric {attribute!r}, which rank "
                        f"{self._trainer.global_rank} does not have. Create it on every rank, in the module's __init__."
                    )
            self._results[key] = logged
        return self._results[key]

    # In evaluation, where ranks meet only at a loader's end

    def hold_step(self, step: int) -> None:
        """Keep this batch's values from the loggers."""
        self._first_step = step if self._first_step is None else self._first_step
        for key, entry in self._steps.items():
            if not (logged := self._results[key]).has_reset:
                number, (_, name) = step - self._first_step, names.forked_name(self._results, logged, on_step=True)
                label = entry.label._replace(key=f"{number}:{key}", details=(number, name, logged.meta.logger))
                self._held.append(entry._replace(label=label))
                names.step_value.set(logged, None)
        self._steps.clear()

    def count_summaries(self) -> None:
        """What a repeat has logged counts after all if no rank had the key in an earlier round.

        The repeated samples would have given it there, so it is about the rank's whole share.
        """
        summaries, first, self._summaries, self._first_batch = self._summaries, self._first_batch, {}, {}
        if self._group().control.all_max(_SUMMARIES, [bool(summaries)])[0]:
            by_rank = self._group().control.gather(_SUMMARIES, first)
            for (key, number), add in summaries.items():
                if all(other.get(key, number) >= number for other in by_rank):
                    add()

    def write_steps(self) -> None:
        """Give the loggers the reduced values of the loader's batches."""
        trainer, held, loader = self._trainer, self._held, self._results.dataloader_idx or 0
        rows: dict[int, dict[str, Any]] = {}
        reduced, _ = reduce_by_name(self._group(), held, _shown("the end of the evaluation data", held), bool(held))
        for label, value in reduced:
            number, name, is_for_loggers = label.details
            if is_for_loggers:
                rows.setdefault(number, {})[name] = value
        steps = names.seen_batches(names.active_loop(trainer))
        first = steps[loader] if self._first_step is None else self._first_step
        for number, row in sorted(rows.items()):
            names.logged_metrics(trainer).update(row)
            names.logger_connector(trainer).log_metrics(row, step=first + number)
            steps[loader] = max(steps[loader], first + number + 1)  # another rank may have had more batches
        self._held, self._first_step = [], None


def _log_in_place(logged: Any, value: Any, log_value: Callable[[], None]) -> None:
    """Lightning moves a key's state to the value's device each time. Even if it is there, that is most of the cost."""
    if not (logged is not None and logged.is_tensor and logged.value.device == value.device):
        return log_value()
    logged.to = lambda _: logged
    try:
        log_value()
    finally:
        del vars(logged)["to"]


def epoch_total(logged: Any) -> tuple[Tensor | None, Any]:
    """This rank's value of the epoch, and its weight. A torchmetrics object has its own exchange."""
    if logged.is_tensor and logged.meta.is_mean_reduction:
        return logged.value.double() / logged.cumulated_batch_size, logged.cumulated_batch_size
    return logged.value if logged.is_tensor else None, 1


def _shown(place: str, entries: Sequence[Entry], news: bool = True) -> str:
    return f"{place}, to reduce {entries[-1].label.origin}" if entries and news else place


@cache
def _warn_of_nan(name: str) -> None:
    log.warning("self.log(%r) got NaN from an evaluation batch of one sample, and leaves that batch out.", name)


def _is_synced(value: Any, options: dict[str, Any]) -> bool:
    """Whether the value is reduced over all ranks. A subgroup's values take Lightning's path."""
    if isinstance(value, Metric):
        return value.sync_on_compute and value.process_group is None and not options.get("rank_zero_only")
    whole_world = options.get("sync_dist_group") in (None, dist.group.WORLD)
    return bool(options.get("sync_dist")) and whole_world and not options.get("rank_zero_only")

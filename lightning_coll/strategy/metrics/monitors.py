"""Schedulers, early stops and best checkpoints act on one agreed value, also where ``sync_dist`` was not given.

That value replaces the rank's own in ``trainer.callback_metrics`` only, not for loggers or the progress bar.
"""

import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import wraps
from numbers import Real
from typing import Any, TypeGuard

import torch
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_coll.comm.groups import Group
from lightning_coll.engines.metrics.by_name import Entry, Label, reduce_by_name
from lightning_coll.strategy import lightning_names as names
from lightning_coll.strategy.context import RunContext
from lightning_coll.strategy.metrics.logged_values import epoch_total

_PLATEAU = "ReduceLROnPlateau.step"
_ASSIGNED, _STEP, _EPOCH = 0, 2, 4
"""Later levels win. One above each is rank 0's value of a key with ``rank_zero_only=True``."""


class Monitors:
    """Takes the logged values that are not for all ranks to reduce, and reduces those that something monitors."""

    def __init__(self, context: RunContext, group: Callable[[], Group]) -> None:
        self._context, self._group = context, group
        self._monitors: set[str] = set()
        self._watch_all = False  # the user's code steps a scheduler, and may read any key for it
        self._steps: dict[str, Entry] = {}
        self._totals: dict[bool, dict[str, Any]] = {True: {}, False: {}}  # by whether they are training's
        self._changed: set[bool] = set()
        self._agreed: dict[tuple[bool, bool], dict[str, Tensor]] = defaultdict(dict)  # by that, and by ``on_step``
        self._settled: dict[str, object] = {}
        self._stock_step: Callable[..., None] | None = None

    def before_fit(self) -> None:
        trainer, module = self._context.trainer, self._context.module
        callbacks, schedulers = trainer.callbacks, trainer.lr_scheduler_configs  # type: ignore[attr-defined]
        own = {name for user in (*callbacks, *schedulers) if isinstance(name := getattr(user, "monitor", 0), str)}
        attributes = (value for owner in (module, *callbacks) for value in vars(owner).values())
        by_hand = any(isinstance(value, ReduceLROnPlateau) for value in attributes) or (
            bool(schedulers) and (not module.automatic_optimization or is_overridden("lr_scheduler_step", module))
        )
        for monitors, watch_all in self._context.control.gather("the monitors", (own, by_hand)):
            self._monitors |= monitors
            self._watch_all |= watch_all
        self._share_plateau_steps()

    def close(self) -> None:
        if self._stock_step is not None:
            ReduceLROnPlateau.step = self._stock_step  # type: ignore[method-assign]

    def note(self, results: Any, logged: Any, weight: Callable[[], Any]) -> None:
        """``logged`` has a new value."""
        if logged.meta.on_step and results.training:
            keys = names.forked_name(results, logged, on_step=True)
            if self._is_watched(keys) and _is_scalar(value := names.step_value(logged)):
                self._forget(keys, results.training, on_step=True)
                self._steps |= self._entry(logged, _STEP, keys, value.detach(), weight())
        if logged.meta.on_epoch:
            keys = names.forked_name(results, logged, on_step=False)
            self._forget(keys, results.training, on_step=False)
            self._totals[results.training][keys[1]] = logged
            self._changed.add(results.training)

    def overlay(self, training: bool, on_step: bool, values: dict[str, Tensor]) -> None:
        """Put agreed values in the place of those that Lightning has just taken for callbacks."""
        values.update({key: value for key, value in self._agreed[training, on_step].items() if key in values})

    def agree(self, place: str, with_totals: bool = False, fill: bool = False) -> None:
        """On all ranks. A key that nothing watches is taken only to ``fill`` a gap, on a rank that counted no batch."""
        if self._context.world_size == 1:
            return
        trainer, training = self._context.trainer, self._context.trainer.training
        entries, self._steps = dict(self._assigned()) | self._steps, {}
        news = bool(entries)
        if with_totals:
            news |= training in self._changed
            self._changed.discard(training)
            for logged in self._totals[training].values():
                entries |= {} if logged.has_reset else self._total(names.results(trainer), logged)
        held = {key for entry in entries.values() for key in entry.label.details[1]}
        reduced, _ = reduce_by_name(self._group(), list(entries.values()), place, news)
        for label, value in sorted(reduced, key=lambda result: result[0].details[0]):
            level, keys = label.details
            values = dict.fromkeys(keys, value)
            if self._is_watched(keys):
                self._settled |= values
                if level >= _STEP:
                    self._agreed[(True, True) if level < _EPOCH else (training, False)].update(values)
            elif not fill or held.intersection(keys):
                continue
            names.callback_metrics(trainer).update(values)

    def _is_watched(self, keys: Iterable[str]) -> bool:
        return self._watch_all or not self._monitors.isdisjoint(keys)

    def _forget(self, keys: Iterable[str], training: bool, on_step: bool) -> None:
        for key in keys:
            self._agreed[training, on_step].pop(key, None)

    def _total(self, results: Any, logged: Any) -> dict[str, Entry]:
        keys = names.forked_name(results, logged, on_step=False)
        if not self._is_watched(keys) and (logged.meta.sync.rank_zero_only or not logged.is_tensor):
            return {}
        value, weight = epoch_total(logged) if logged.is_tensor else (logged.value.compute(), 1)
        return self._entry(logged, _EPOCH, keys, value, weight) if _is_scalar(value) else {}

    def _entry(self, logged: Any, level: int, keys: tuple[str, str], value: Tensor, weight: Any) -> dict[str, Entry]:
        meta = logged.meta
        level += meta.sync.rank_zero_only and self._context.rank == 0
        # A subgroup's value of a step is a sum over its ranks already.
        reduced = not logged.is_tensor or (meta.sync.should and not meta.sync.rank_zero_only and level < _EPOCH)
        op = "mean" if reduced else meta.reduce_fx.__name__
        label = _label(level, op, keys, logged.value.dtype if logged.is_tensor else torch.float32)
        return {label.key: Entry(label, value, weight)}

    def _assigned(self) -> Iterator[tuple[str, Entry]]:
        """Monitored values that user code has put straight into ``trainer.callback_metrics``."""
        values, loop = names.callback_metrics(self._context.trainer), self._context.trainer.fit_loop.epoch_loop
        fresh = {key for key in self._monitors & values.keys() if values[key] is not self._settled.get(key)}
        for results in map(names.results, (loop, loop.val_loop)) if fresh else ():
            for logged in results.values():
                fresh -= {*names.forked_name(results, logged, True), *names.forked_name(results, logged, False)}
        for key in fresh:
            value: Any = values[key]
            value = torch.tensor(float(value), dtype=torch.float64) if isinstance(value, Real) else value
            if _is_scalar(value):
                label = _label(_ASSIGNED, "mean", (key, key), torch.float64)
                yield label.key, Entry(label, value.detach())

    def _share_plateau_steps(self) -> None:
        """The user may step one with any number. The class is changed, as an instance's attributes are its state."""
        context, stock = self._context, self._stock_step or ReduceLROnPlateau.step

        @torch.compiler.disable
        @wraps(stock)
        def step(scheduler: ReduceLROnPlateau, metrics: Any, *args: Any, **kwargs: Any) -> None:
            is_ours = any(scheduler.optimizer.param_groups is one.param_groups for one in context.optimizers)
            if is_ours and not context.failing:
                (bits,) = struct.unpack("q", struct.pack("d", metrics := float(metrics)))
                largest, inverted_smallest = context.control.all_max(_PLATEAU, [bits, ~bits])
                if largest != ~inverted_smallest:
                    metrics = sum(context.control.gather(_PLATEAU, metrics)) / context.world_size
            stock(scheduler, metrics, *args, **kwargs)

        self._stock_step, ReduceLROnPlateau.step = stock, step  # type: ignore[method-assign]


def _label(level: int, op: str, keys: tuple[str, str], dtype: torch.dtype) -> Label:
    return Label(op, f"{level}:{op}:{keys[1]}", dtype, repr(keys[0]), (level, keys))


def _is_scalar(value: Any) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.numel() == 1

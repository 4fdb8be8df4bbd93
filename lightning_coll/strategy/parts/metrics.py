"""Exact reductions behind ``self.log``, ``self.all_gather`` and ``strategy.reduce``.

``self.log`` itself never communicates. Ranks reduce what they have logged at points that all of them reach, so it
does not matter which rank logs which key, or in what order.
"""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from lightning.pytorch import LightningModule
from torch import Tensor

from lightning_coll.comm.groups import groups
from lightning_coll.engines.evaluation import tensors
from lightning_coll.engines.evaluation.by_name import Entry, reduce_by_name
from lightning_coll.local.eager import skip_frame
from lightning_coll.local.logs import get_logger
from lightning_coll.strategy.internals import meeting_points
from lightning_coll.strategy.internals.logged_values import Ledger, active_store, reading_line, stores
from lightning_coll.strategy.parts.part import Part

log = get_logger(__name__)

_AFTER_STEP, _AFTER_HOOKS = 1, 2
"""The two points of a training batch. Ranks meet at those up to the latest that any of them has needed."""


class Metrics(Part):
    """Decides when logged values are reduced."""

    _ledgers: Sequence[Ledger] = ()
    _needed = 0
    _first_batch = True
    _has_logger = False
    _warned = False

    def before_process_group(self) -> None:
        # Our gather is a graph break, which torch 2.12 cannot make in a frame that has read ``group.WORLD``.
        skip_frame(LightningModule.all_gather)

    def reduce(self, tensor: Any, group: Any, reduce_op: Any) -> Any:
        if not isinstance(tensor, Tensor) or self._alone("strategy.reduce"):
            return tensor
        return tensors.reduce(tensor, group, reduce_op)

    def all_gather(self, tensor: Tensor, group: Any, sync_grads: bool) -> Tensor:
        if self._alone("self.all_gather"):
            return tensor.unsqueeze(0) if dist.is_initialized() else tensor
        return tensors.all_gather(tensor, group, sync_grads)

    def _alone(self, call: str) -> bool:
        if dist.is_initialized() and self.strategy.failing:
            log.warning("Rank %d is failing, so %s gives its own value only.", self.strategy.global_rank, call)
            return True
        return not dist.is_initialized()

    # Taking over self.log

    def before_setup(self) -> None:
        trainer, patches, control = self.trainer, self.strategy.patches, self.strategy.control
        control.log_request = control.agreed_log = self._needed = 0
        self._ledgers = [Ledger(trainer, store) for store in stores(trainer)]
        for ledger in self._ledgers:
            ledger.attach(patches, self._request, self._on_early_read)
        meeting_points.after_training_step(trainer, patches, lambda: self._in_training_batch(_AFTER_STEP))
        meeting_points.before_step_checkpoint(trainer, patches, self._before_step_checkpoint)
        meeting_points.after_batch_hooks(trainer, patches, self._after_batch_hooks)
        meeting_points.around_epoch_hooks(trainer, patches, self._start_epoch, self._reduce_epoch)

    def on_train_start(self) -> None:
        self._first_batch = True
        (has_logger,) = self.strategy.control.vote("the start of training", [bool(self.trainer.loggers)])
        self._has_logger = bool(has_logger)

    def teardown(self) -> None:
        ledgers, self._ledgers = self._ledgers, ()
        for ledger in ledgers:
            ledger.detach()

    @property
    def _ledger(self) -> Ledger | None:
        store = active_store(self.trainer)
        return next((ledger for ledger in self._ledgers if ledger.store is store), None)

    # Values of a step

    def _request(self, hook: str) -> None:
        """The request rides on control frames that are sent anyway, so a run that logs nothing sends nothing."""
        if self.trainer.training:
            control = self.strategy.control
            control.log_request = max(
                control.log_request, _AFTER_HOOKS if hook == "on_train_batch_end" else _AFTER_STEP
            )

    def _in_training_batch(self, point: int) -> None:
        self._needed = max(self._needed, self.strategy.control.agreed_log)
        # Another rank's first request may still be on its way, and a logger must never get an unreduced value.
        writes = point == _AFTER_HOOKS and self._has_logger and meeting_points.writes_this_step(self.trainer)
        if self._needed >= point or self._first_batch or writes:
            self._reduce_step("the end of the training batch")

    def _before_step_checkpoint(self) -> None:
        if not self.strategy.failing:
            self._reduce_step("ModelCheckpoint reading the logged values")

    def _after_batch_hooks(self) -> None:
        if self.trainer.training:
            self._in_training_batch(_AFTER_HOOKS)
            self._first_batch = False
        else:
            self._reduce_step(self.strategy.evaluation.place)

    def _reduce_step(self, place: str) -> None:
        if (ledger := self._ledger) is not None:
            entries = ledger.step_entries()
            ledger.publish(reduce_by_name(groups.world, entries, bool(entries), True, _shown(place, entries)).results)

    def _warn_of_own_value(self) -> None:
        strategy, ledger = self.strategy, self._ledger
        if self._warned or ledger is None or not strategy.is_global_zero or strategy.world_size == 1:
            return
        if self.trainer.training and (line := reading_line()):
            self._warned = True
            log.warning(
                "%s reads the logged values before the step has ended, so %s still holds each rank's own value there. "
                "For the reduced one, read it in a later hook, or call self.trainer.strategy.reduce(value).",
                line,
                ledger.step_entries()[-1].label.origin,
            )

    # Values of an epoch

    def _start_epoch(self) -> None:
        self.strategy.evaluation.find_metrics()
        self._reduce_epoch(at_end=False)

    def _reduce_epoch(self, at_end: bool = True) -> None:
        place = "the end of the epoch" if at_end else "the start of the epoch"
        while self._ledger is not None and not self._exchange_totals(place, with_objects=at_end, arrived=True):
            pass

    def _on_early_read(self, on_step: bool) -> None:
        """A hook reads what was logged since the last meeting point. The other ranks answer at their next one."""
        if on_step:  # they may be in the backward pass, and could not answer
            self._warn_of_own_value()
        elif not self.strategy.failing:
            line = reading_line()
            self._exchange_totals(f"reading the logged values{f' at {line}' if line else ''}", True, arrived=False)

    def _exchange_totals(self, place: str, with_objects: bool, arrived: bool) -> bool:
        ledger = self._ledger
        assert ledger is not None
        steps = ledger.step_entries()
        totals, news = ledger.epoch_entries(with_objects)
        entries = [*totals, *steps]
        shown = _shown(place, entries if news or steps else [])
        outcome = reduce_by_name(groups.world, entries, news or bool(steps), arrived, shown)
        ledger.publish(outcome.results)
        return outcome.all_arrived


def _shown(place: str, entries: Sequence[Entry]) -> str:
    return f"{place}, to reduce {entries[-1].label.origin}" if entries else place

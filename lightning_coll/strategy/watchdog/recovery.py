"""What the strategy's collectives and saves do after an exception."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

import torch
import torch.distributed as dist
from typing_extensions import override

from lightning_coll.comm import backend
from lightning_coll.engines.watchdog import rendezvous
from lightning_coll.engines.watchdog.diagnosis import END_OF_HOOKS
from lightning_coll.engines.watchdog.peers import current_peers
from lightning_coll.engines.watchdog.rendezvous import Outcome
from lightning_coll.engines.watchdog.timing import TIMING, BackgroundCall
from lightning_coll.errors import CheckpointError, RankMismatchError
from lightning_coll.process.logs import get_logger
from lightning_coll.strategy.adapter import Adapter
from lightning_coll.strategy.context import RunContext
from lightning_coll.strategy.loop_events import LoopEvents, Order
from lightning_coll.strategy.patches import Patches

log = get_logger(__name__)


class Rescuer(Protocol):
    def on_stuck_device(self) -> None: ...

    def on_own_failure(self) -> None: ...

    def run(self) -> None: ...


class Recovery(Adapter):
    """Collectives work after an exception if every rank has one. Otherwise each call acts on this rank alone."""

    def __init__(self, context: RunContext, finish_weights: Callable[[], None]) -> None:
        super().__init__(context)
        self._finish_weights = finish_weights
        self.patches = Patches()
        """Those that outlast a failed run."""
        self._outcome: Outcome | None = None
        self._wait_for_weights: Callable[[], object] | None = None
        self.rescuer: Rescuer | None = None
        self.acts_alone: bool | None = None
        """Set while the rescuer decides whether collectives work."""
        self._spoiled = self._caught = self._saves_alone = self._warned = False

    def is_failing(self) -> bool:
        if self.acts_alone is not None:
            return self.acts_alone
        if not self.context.has_trainer or not self.trainer.interrupted or self.context.stopping:
            return False
        if self._saves_alone or not dist.is_initialized():
            return True
        if self.context.world_size == 1:
            return False
        if not self._caught:
            return self._outcome != Outcome.SAME_PLACE
        if rendezvous.regroup(rendezvous.CAUGHT):
            return False
        if not self._warned:
            self._warned = True
            log.warning("Rank %d goes on alone: the strategy's collectives give its own values.", dist.get_rank())
        return True

    def before_run(self) -> None:
        self.patches.undo()
        self._outcome = None
        self.context.in_exception_hooks = self._spoiled = self._caught = self._warned = False

    def rescue(self, outcome: Outcome) -> None:
        """Save the last finished step. The abort also frees the other ranks, wherever they wait for this one."""
        if (rescuer := self.rescuer) is not None:
            if outcome in (Outcome.DESYNCED, Outcome.INCOMPLETE):
                _abort()
            rescuer.run()

    def after_rendezvous(self, outcome: Outcome) -> None:
        """Before the exception hooks."""
        self._outcome = outcome
        if outcome == Outcome.SAME_PLACE:
            self._finish_weights()
            self.context.events.save_checkpoint.around(Order.WATCHDOG, self._save)
        elif outcome == Outcome.DESYNCED:  # ranks agree before each optimizer step, so only gradients are on their way
            _abort()
        elif outcome == Outcome.INCOMPLETE:
            wait_for_device = _device_wait(self.context.device, whole=True)
            if not _finishes(wait_for_device, TIMING.settle_s):  # a healthy GPU may be seconds behind the host
                self._check_weights()
                _abort()

    def check_can_save(self) -> None:
        if self._spoiled and self.context.rank == 0 and self.acts_alone is None:
            raise CheckpointError(
                "Rank 0 saves nothing: its weights were waiting for a collective that had to be aborted, so they may "
                "hold anything. Resume from an earlier checkpoint."
            )

    def before_teardown(self) -> None:
        """Moving the model off a GPU waits for every collective that was launched, unless that is aborted."""
        outcome, self._outcome = self._outcome, None
        if outcome == Outcome.INCOMPLETE and backend.has_transfers():
            _abort()
        elif outcome == Outcome.SAME_PLACE:
            with suppress(RuntimeError):  # a peer is gone, which the watchdog reports
                while not self._all_are_in(END_OF_HOOKS):  # one that saves alone comes later
                    pass

    def after_teardown(self) -> None:
        self._wait_for_weights = None
        if (peers := current_peers()) and peers.on_end == self._check_weights:
            peers.on_end = peers.before_abort = None
        if self.context.in_exception_hooks:
            self.context.in_exception_hooks, self._caught = False, True
            rendezvous.regroup_on_next_collective()
            if peers is not None:
                LoopEvents(self.trainer, self.patches).save_checkpoint.around(Order.WATCHDOG, self._save)

    @override
    def before_process_group(self) -> None:
        rendezvous.require(rendezvous.regroup(rendezvous.NEXT_RUN), "start another run")

    @override
    def after_setup(self) -> None:
        if peers := current_peers():
            self._wait_for_weights = _device_wait(self.context.device, self.options.overlap_param_gather)
            peers.on_end, peers.before_abort = self._check_weights, self._before_abort

    def _check_weights(self) -> None:
        """An aborted NCCL collective leaves any values, and the kernels queued behind it then run on those."""
        self._spoiled |= not _finishes(self._wait_for_weights, TIMING.parting_s / 2)
        if self._spoiled and (rescuer := self.rescuer):
            rescuer.on_stuck_device()

    def _before_abort(self) -> None:
        if (rescuer := self.rescuer) and not _finishes(self._wait_for_weights, TIMING.parting_s / 2):
            rescuer.on_stuck_device()

    def _save(self, save_checkpoint: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """A rescue is worth more than an error: if the others are elsewhere or gone, save what this rank has."""
        call = f"save_checkpoint after an exception at step {self.trainer.global_step}"
        together = False
        with suppress(RuntimeError):
            together = not self.is_failing() and self._all_are_in(call)
        self._saves_alone = not together
        try:
            save_checkpoint(*args, **kwargs)
        finally:
            self._saves_alone = False

    def _all_are_in(self, call: str) -> bool:
        try:
            self.context.control.all_max(call)
        except RankMismatchError:
            return False
        return True


def _device_wait(device: torch.device, whole: bool) -> Callable[[], object] | None:
    """What waits, from any thread, for the work on this thread's stream or on the ``whole`` device."""
    if device.type == "cpu":
        return None
    module = torch.get_device_module(device)
    return partial(module.synchronize, device) if whole else module.current_stream(device).synchronize


def _finishes(wait: Callable[[], object] | None, within_s: float) -> bool:
    return wait is None or BackgroundCall(wait).finished(within_s)


def _abort() -> None:
    if peers := current_peers():
        peers.abort()

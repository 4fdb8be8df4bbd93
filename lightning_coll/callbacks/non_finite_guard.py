"""Names the rank and parameter where a NaN or inf first arose, and stops or skips the step."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from typing_extensions import override

from lightning_coll.comm.control import ControlChannel, Rider, Seat
from lightning_coll.engines.parallel.reducer import Reducer
from lightning_coll.engines.parallel.replicas import SharedBuffers, writable
from lightning_coll.errors import ConfigError, NonFiniteError
from lightning_coll.process import readers
from lightning_coll.process.logs import get_logger
from lightning_coll.process.readers import read_argument
from lightning_coll.strategy.coll_strategy import CollStrategy
from lightning_coll.strategy.loop_events import Order

log = get_logger(__name__)

_LOSS = ""  # no parameter has this name
# A scaler halves its scale at each overflow. After this many in a row, the scale is not the cause.
_OVERFLOWS_IN_A_ROW = 30
_RANKS_SHOWN = 4


class _Page(NamedTuple):
    step: int
    labels: list[str]
    finite: Tensor
    arrival: Any
    """On CUDA, the event after which ``finite`` can be read."""


class FiniteLog:
    """Finds the first non-finite tensor among those noted, without waiting for a GPU unless asked to."""

    def __init__(self, if_counted: Callable[[Tensor], Tensor] = lambda value: value) -> None:
        self._if_counted = if_counted
        self._labels: list[str] = []
        self._sums: list[Tensor] = []
        self._pages: deque[_Page] = deque()

    def __reduce__(self) -> tuple:
        return FiniteLog, ()  # a copy of the callback has no part in this run

    @property
    def last_label(self) -> str | None:
        """Of what has yet to be sent."""
        return self._labels[-1] if self._labels else None

    @property
    def has_unread(self) -> bool:
        return bool(self._pages)

    def note(self, label: str, tensor: Tensor) -> None:
        """One pass over ``tensor``: a sum is finite only if all its terms are."""
        values = tensor.detach()
        values = values.coalesce().values() if values.is_sparse else values
        values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
        self._labels.append(label)
        self._sums.append(self._if_counted(values.sum(dtype=torch.promote_types(values.dtype, torch.float32))))

    def send(self, step: int) -> None:
        """Start moving what was noted to the host."""
        labels, sums, self._labels, self._sums = self._labels, self._sums, [], []
        if sums:
            device = sums[-1].device
            finite = torch.stack([value.to(device, non_blocking=True) for value in sums]).isfinite()
            on_host = finite.to("cpu", non_blocking=True)
            arrival = torch.cuda.current_stream(device).record_event() if finite.is_cuda else None
            self._pages.append(_Page(step, labels, on_host, arrival))

    def read(self, wait: bool) -> Iterator[tuple[int, list[str]]]:
        """For each ``send`` that has arrived: its step, and the labels of the non-finite tensors in their order."""
        while self._pages:
            step, labels, finite, arrival = self._pages[0]
            if arrival is not None and not arrival.query():
                if not wait:
                    return
                arrival.synchronize()
            self._pages.popleft()
            yield step, [] if finite.all() else list(compress(labels, (~finite).tolist()))


class _Ride:
    """Asks on the frame that ends the gradient exchange whether any rank has doubts, which saves a frame per step."""

    def __init__(self, control: ControlChannel, reducer: Reducer, has_doubts: Callable[[], bool]) -> None:
        self._reducer, self._rounds = reducer, reducer.rounds
        self.rider = Rider(Seat.NON_FINITE, lambda: [reducer.in_round or has_doubts()])
        self.rider.join(control)

    def __reduce__(self) -> tuple:
        return type(None), ()  # a copy of the callback has no part in this run

    def clears_step(self) -> bool:
        """Whether gradients were averaged since the last call, and no rank had doubts. All ranks get one answer."""
        before, self._rounds = self._rounds, self._reducer.rounds
        return before != self._rounds and not self.rider.agreed[0]


class NonFiniteGuard(Callback):
    """Look at each rank's loss and gradients before they are averaged, which would hide where a NaN came from.

    Args:
        action: ``"stop"`` raises ``NonFiniteError`` on every rank. ``"skip"`` leaves out that optimizer step on every
            rank, at the price of one wait for the GPU and one more exchange per step.
        max_skips: How many steps of the run may be skipped before it stops after all.
    """

    def __init__(self, *, action: str = "stop", max_skips: int = 10) -> None:
        self.action: str = read_argument(self, "action", action, readers.one_of("stop", "skip"))
        self.max_skips: int = read_argument(self, "max_skips", max_skips, readers.index)
        self.skipped = 0
        self._hooks: dict[Tensor, Any] = {}
        self._ride: _Ride | None = None
        self._reset()

    def _reset(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()
        if self._ride is not None:
            self._ride.rider.leave()
        self._ride = None
        self._log = FiniteLog()
        self._unhooked: dict[Tensor, str] = {}
        self._finding: tuple[int, str] | None = None
        self._overflows = (-1, 0)
        self._buffers: SharedBuffers | None = None
        self._clean_buffers: dict[str, Tensor] = {}
        self._stepped = True

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not isinstance(trainer.strategy, CollStrategy):
            raise ConfigError(
                f"NonFiniteGuard cannot see or skip the steps of {type(trainer.strategy).__name__}. "
                "Use strategy='coll', or remove the callback."
            )

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        strategy = _strategy(trainer)
        self._reset()
        self._log = FiniteLog(strategy.parallel.weighting.weights.if_counted)  # a batch of weight zero adds no NaN
        self._unhooked = {param: name for name, param in pl_module.named_parameters()}
        self._buffers = SharedBuffers(pl_module) if self.action == "skip" else None
        strategy.context.events.unscaled_loss.around(Order.CALLBACKS, self._note_loss)
        # Lightning leaves out on_save_checkpoint when it saves the weights only.
        strategy.context.events.save_checkpoint.before(Order.CALLBACKS, partial(self._before_save, strategy))
        strategy.parallel.core.vetoes.append(lambda _: self._veto(strategy))
        control, sync = strategy.context.control, strategy.parallel.core.bucketed
        # Under torch's wrapper the frame comes before backward, and under local SGD it stays within a site.
        if sync is not None and sync.control is control and Seat.NON_FINITE not in control.riders:
            self._ride = _Ride(control, sync.reducer, partial(self._has_doubts, strategy))

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        for param in [param for param in self._unhooked if param.requires_grad]:  # a frozen one takes no hook
            self._hooks[param] = param.register_hook(partial(self._log.note, self._unhooked.pop(param)))
        if self._buffers is not None and self._stepped:
            self._stepped = False
            self._clean_buffers = {name: writable(b).clone() for name, b in self._buffers.named().items()}

    @override
    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._log.send(trainer.global_step)

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._catch_up(_strategy(trainer))
        self._reset()

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._reset()

    @override
    def state_dict(self) -> dict[str, Any]:
        return {"skipped": self.skipped} if self.skipped else {}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.skipped = state_dict["skipped"]

    def _note_loss(self, pre_backward: Callable[[Tensor], None], loss: Tensor) -> None:
        self._log.note(_LOSS, loss)
        pre_backward(loss)

    def _before_save(self, strategy: CollStrategy) -> None:
        """A GPU answers late, and spoiled weights must not take the place of the last good checkpoint."""
        if self.action == "stop" and (self._hooks or self._unhooked) and not strategy.context.failing:
            self._catch_up(strategy)

    def _catch_up(self, strategy: CollStrategy) -> None:
        self._log.send(strategy.context.trainer.global_step)
        self._read(strategy, wait=True)
        self._judge(strategy, may_skip=False)

    def _has_doubts(self, strategy: CollStrategy) -> bool:
        if self._log.last_label == _LOSS:  # a loss is reported with its gradients
            return True
        self._log.send(strategy.context.trainer.global_step)
        self._read(strategy, wait=False)
        return self._finding is not None or (self.action == "skip" and self._log.has_unread)

    def _veto(self, strategy: CollStrategy) -> bool:
        self._stepped = True
        if self._ride is not None and self._ride.clears_step():
            return False
        return self._judge(strategy, may_skip=self.action == "skip")

    def _judge(self, strategy: CollStrategy, may_skip: bool) -> bool:
        """Agree on whether any rank has found something; return whether to skip the step."""
        trainer = strategy.context.trainer
        self._log.send(trainer.global_step)
        self._read(strategy, wait=may_skip)
        if not strategy.context.control.all_max("NonFiniteGuard", [self._finding is not None])[0]:
            return False
        report = self._report(strategy)
        if not may_skip or self.skipped >= self.max_skips:
            advice = "use action='skip'" if self.action == "stop" else f"raise max_skips, now {self.max_skips}"
            raise NonFiniteError(
                f"{report}\nCheck that rank's batch and the learning rate; Trainer(detect_anomaly=True) names the "
                f"operation. To leave out such steps, {advice}."
            )
        self.skipped += 1
        if strategy.is_global_zero:
            log.warning("%s\nAll ranks skip this step (%d of at most %d).", report, self.skipped, self.max_skips)
        trainer.lightning_module.zero_grad()
        clean_buffers = self._clean_buffers
        if self._buffers is not None:  # the batch has reached BatchNorm's statistics
            for name, buffer in self._buffers.named().items():
                if name in clean_buffers and clean_buffers[name].shape == writable(buffer).shape:
                    writable(buffer).copy_(clean_buffers[name])
        return True

    def _read(self, strategy: CollStrategy, wait: bool) -> None:
        scaler = strategy.parallel.scaler
        for step, bad in self._log.read(wait):
            names = [name for name in bad if name != _LOSS]
            if bad and _LOSS not in bad and scaler is not None and scaler.is_enabled():
                last, count = self._overflows
                self._overflows = step, count + step - last if step - last <= 1 else 1
                if self._overflows[1] < _OVERFLOWS_IN_A_ROW:
                    continue
            if bad and self._finding is None:
                places = ["the loss"] * (_LOSS in bad) + [f"the gradient of {name!r}" for name in names[:1]]
                self._finding = step, ", then ".join(places) + (f" and {len(names) - 1} more" if names[1:] else "")

    def _report(self, strategy: CollStrategy) -> str:
        # A GPU answers late, and a rank that merely caught the NaN from the average may have answered first.
        self._read(strategy, wait=True)
        findings, self._finding = strategy.context.control.gather("NonFiniteGuard's report", self._finding), None
        step = min(finding[0] for finding in findings if finding)
        lines = [
            f"  rank {rank}: {finding[1]}" for rank, finding in enumerate(findings) if finding and finding[0] == step
        ]
        if lines[_RANKS_SHOWN:]:
            lines[_RANKS_SHOWN:] = [f"  and {len(lines) - _RANKS_SHOWN} more ranks"]
        module = strategy.context.module
        if step == module.global_step:  # no update has come since
            spoiled = (name for name, param in module.named_parameters() if not torch.isfinite(param).all())
            lines += [f"  Parameter {name!r} itself was not finite before this step." for name in list(spoiled)[:1]]
        return "\n".join([f"A NaN or inf first arose at step {step}, in:", *lines])


def _strategy(trainer: Trainer) -> CollStrategy:
    assert isinstance(trainer.strategy, CollStrategy)
    return trainer.strategy

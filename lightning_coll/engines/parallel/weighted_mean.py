"""Makes a step's gradient that of the weighted mean of its batches' losses, over all ranks."""

import math
from collections import deque
from contextlib import ExitStack, nullcontext
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer
from typing_extensions import override

from lightning_coll.engines.parallel.batch_weights import Backward, BatchWeights, changing_gradients, finite_part
from lightning_coll.engines.parallel.data_parallel import DataParallel
from lightning_coll.engines.parallel.invariance import refuse
from lightning_coll.engines.parallel.other_collectives import last_own_nodes
from lightning_coll.errors import ConfigError
from lightning_coll.ranks import get_global_rank


class _Reading(NamedTuple):
    """One batch's weight, on its way to the host."""

    number: int
    place: str
    value: float | Tensor
    arrival: Any = None
    """On a GPU, the event after which ``value`` can be read."""


def _start_reading(weight: Tensor) -> tuple[Tensor, Any]:
    on_host, device = weight.to("cpu", non_blocking=True), weight.device
    is_late = device.type != "cpu"
    return on_host, torch.get_device_module(device).current_stream(device).record_event() if is_late else None


class WeightedMean(BatchWeights):
    """``weigh`` comes before each ``end_forward``. All arithmetic is on the device.

    The step's total weight is known only in its last round. So each loss is weighted against an estimate that all ranks
    share, and what has accumulated is rescaled when the estimate changes. Gradients thus keep their usual size, and
    are final as the last exchange ends. Under ``invariant`` the estimate would depend on the world size: there each
    gradient is multiplied by its weight as it reaches its parameter, and the sum is divided by the total.
    """

    def __init__(self, parallel: DataParallel, scales_loss: bool) -> None:
        super().__init__(parallel)
        self._key, self._scales_loss = parallel.options.loss_weight_key, scales_loss
        has_half = any(param.dtype == torch.float16 for param in self._parameters())
        if has_half and parallel.options.invariant:
            refuse("loss_weight_key and float16 weights, whose gradients would overflow", "Use bf16 or '16-mixed'")
        self._follows_each_round = has_half or scales_loss  # float16 has no room for a poor estimate
        self._weights: list[Tensor] = []
        """This rank's, in the present step."""
        self._total = self._estimate = self._scalar(1.0)
        self._communicates: bool | None = None
        self._skips_on_device = False
        # What the host knows. Batches are numbered from 1.
        self._readings: deque[_Reading] = deque()
        self._number = self._first_of_step = self._last_positive = 0
        self._fault = ""

    def weigh(self, weight: object, place: str) -> None:
        """A weight that is not valid counts as zero, until all ranks can raise. ``place`` names the batch."""
        if self._is_weighed:  # an optimizer evaluates its closure again
            return
        self._number += 1
        if self._opens_window or not self._weights:
            self._weights, self._first_of_step, self._estimate = [], self._number, self._scalar(1.0)
        if isinstance(weight, Tensor) and weight.numel() == 1 and not weight.is_complex():
            value = weight.detach().reshape(()).to(torch.float64, copy=True)
            self._readings.append(_Reading(self._number, place, *_start_reading(value)))
            value = self._scalar(value.item()) if value.device != self._parallel.device else value
        elif isinstance(weight, Real):
            self._readings.append(_Reading(self._number, place, float(weight)))
            value = self._scalar(float(weight))
        else:
            kind = f"a tensor of shape {tuple(weight.shape)}" if isinstance(weight, Tensor) else type(weight).__name__
            self._note_fault(place, f"no {self._key!r}" if weight is None else f"{kind} as {self._key!r}")
            value = self._scalar(0.0)
        self._weights.append(value.nan_to_num(0, 0, 0).clamp_(min=0))

    @override
    def end_forward(self) -> None:
        if self._is_weighed:
            return
        self._is_weighed, parallel, rounds = True, self._parallel, len(self._weights)
        is_last = not parallel.sync.accumulating
        if parallel.options.invariant:
            self._total = self._invariant_total() if is_last else self._total
            return
        # In between, ranks need not wait for one another.
        if is_last or rounds == 1 or self._follows_each_round or parallel.loop.reads_each_pass:
            self._total = torch.stack(self._weights).sum()
            with self._own_collective():
                parallel.sync.comm.all_reduce(self._total.view(1), "loss weights").wait()
            before, expected = self._estimate, self._total if is_last else self._total * (self._rounds / rounds)
            self._estimate = torch.where(expected > 0, expected, before)
            if rounds > 1:
                self._scale_gradients(before / self._estimate)
        self._factor = self._weights[-1] * self._batches / self._estimate

    @override
    def backward(self, loss: Tensor, run: Backward) -> None:
        is_invariant = self._parallel.options.invariant
        with ExitStack() as hooks:
            if self.is_stand_in:
                hooks.enter_context(self._without_own_gradient(loss))
            elif is_invariant:
                hooks.enter_context(changing_gradients(self._accumulators(), self._times_weight))
            elif not self._is_known_to_count():
                # A weight that is merely late is common: then search only models that have shown collectives.
                nodes = [] if self._readings and self._communicates is False else last_own_nodes(loss)
                self._communicates = bool(self._communicates or nodes)
                hooks.enter_context(changing_gradients(nodes, self._cleaned, leaving=True))
                hooks.enter_context(changing_gradients(self._accumulators(), self._cleaned))
            self._run(loss, run)
        if is_invariant and (sync := self._parallel.bucketed) and sync.reducer.others.in_last_backward:
            cause = "loss_weight_key and a collective in the backward pass, which mixes batches before they are weighed"
            refuse(cause, "Keep each batch's loss to its own rank")
        if is_invariant and not self._parallel.sync.accumulating:
            self._scale_gradients(torch.where(self._total > 0, self._batches / self._total, 0))

    @override
    def if_counted(self, value: Tensor) -> Tensor:
        if not self._weights or self._is_known_to_count():
            return value
        return torch.where(self._weights[-1].to(value.device) > 0, value, 0)

    @override
    def is_empty(self, optimizer: Optimizer) -> bool:
        """A GPU has had the whole backward pass in which to deliver a weight, and one that is positive is enough."""
        has_weight, is_unsure = self._agree(wait=False)
        if has_weight or not is_unsure:
            return not has_weight
        is_fused = type(optimizer) in (Adam, AdamW) and all(group["fused"] for group in optimizer.param_groups)
        if is_fused and not self._scales_loss:  # the way in which a GradScaler makes it skip
            optimizer.found_inf, self._skips_on_device = (self._total == 0).float(), True  # type: ignore[attr-defined]
            return False
        return not self._agree(wait=True)[0]

    @override
    def end_step(self, optimizer: Optimizer) -> None:
        if self._skips_on_device:
            self._skips_on_device = False
            del optimizer.found_inf  # type: ignore[attr-defined]

    @override
    def end(self) -> None:
        self._agree(wait=True)

    # On the device

    def _scalar(self, value: float) -> Tensor:
        return torch.full((), value, dtype=torch.float64, device=self._parallel.device)

    def _own_collective(self) -> Any:
        sync = self._parallel.bucketed
        return sync.reducer.others.own() if sync else nullcontext()

    def _invariant_total(self) -> Tensor:
        comm, size = self._parallel.sync.comm, round(self._batches)
        everyone = torch.stack(self._weights).repeat(comm.size)
        with self._own_collective():
            comm.all_gather(everyone, "loss weights").wait()
        # The same vector on every world size, whichever rank had which batch, and however many had none.
        return torch.cat([everyone, everyone.new_zeros(size)]).sort(descending=True).values[:size].sum()

    def _cleaned(self, gradient: Tensor) -> Tensor:
        """The mean over no tokens is NaN, and so may be its gradient, even times zero."""
        if self._is_known_to_count():
            return gradient
        counts = self._weights[-1].to(gradient.device) > 0
        if not gradient.is_sparse:
            return torch.where(counts, gradient, finite_part(gradient))
        gradient = gradient.clone()
        gradient._values().copy_(self._cleaned(gradient._values()))
        return gradient

    def _times_weight(self, gradient: Tensor) -> Tensor:
        return self._cleaned(gradient) * self._weights[-1].to(gradient.dtype)

    # On the host

    def _is_known_to_count(self) -> bool:
        self._read(wait=False)
        return self._last_positive == self._number

    def _read(self, wait: bool) -> None:
        while self._readings:
            number, place, value, arrival = self._readings[0]
            if arrival is not None and not arrival.query():
                if not wait:
                    return
                arrival.synchronize()
            self._readings.popleft()
            if not 0 <= (value := float(value)) < math.inf:
                self._note_fault(place, f"{value:g} as {self._key!r}")
            elif value:
                self._last_positive = number

    def _note_fault(self, place: str, returned: str) -> None:
        self._fault = self._fault or f"On rank {get_global_rank()}, training_step returned {returned} in {place}."

    def _agree(self, wait: bool) -> tuple[bool, bool]:
        """Whether any rank knows of weight in this step, and whether any has yet to hear from its GPU."""
        self._read(wait)
        control = self._parallel.sync.control
        own = [self._last_positive >= self._first_of_step, bool(self._readings), bool(self._fault)]
        has_weight, is_unsure, has_fault = control.all_max("loss weights", own)
        if has_fault:
            fault = next(filter(None, control.gather("faulty loss weights", self._fault)))
            raise ConfigError(
                f"{fault} With loss_weight_key={self._key!r}, return {{'loss': mean_loss, {self._key!r}: n}}, where n "
                "is one finite number that is not negative. Return 0 for a batch that has nothing to learn from."
            )
        return bool(has_weight), bool(is_unsure)

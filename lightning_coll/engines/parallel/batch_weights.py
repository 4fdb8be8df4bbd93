"""What a micro-batch counts for in its optimizer step, where that is not an equal share."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_coll.engines.parallel.assigned_gradients import weighing_assigned
from lightning_coll.engines.parallel.autograd import accumulators
from lightning_coll.engines.parallel.data_parallel import DataParallel
from lightning_coll.engines.parallel.other_collectives import last_own_nodes
from lightning_coll.engines.parallel.placeholder import Placeholder
from lightning_coll.engines.parallel.replicas import trained_parameters

Factor = float | Tensor
Backward = Callable[[Tensor], object]


class BatchWeights:
    """Stand-in batches, and steps that have fewer batches than the loop divides its losses by::

        with weights.batch(opens_window, rounds, batches):
            loss = parallel.model(batch) / rounds
            weights.end_forward()
            weights.backward(loss, parallel.backward)

    The weight goes on the loss, so that it also reaches the other ranks through any collective in the backward pass.
    """

    def __init__(self, parallel: DataParallel) -> None:
        self._parallel = parallel
        self.is_stand_in = False
        """Whether the batch has weight zero. The loop sets this and the next two for each batch."""
        self.round_has_stand_ins = False
        """The same on all ranks."""
        self.count: int | None = None
        """On all ranks, for the last batch of a short step: its batches, over the ranks that average together."""
        self._opens_window = self._is_weighed = self._in_backward = False
        self._rounds, self._batches = 1, 1.0
        self._factor: Factor = 1.0
        """On the present batch's loss."""
        self._unused: set[Tensor] = set()
        """Under torch's wrapper: the parameters that no real batch of this rank has used in the step."""

    @contextmanager
    def batch(self, opens_window: bool, rounds: int, batches: float) -> Iterator[None]:
        """Encloses a batch's work. A full step has ``rounds`` batches on each rank, and is a mean over ``batches``."""
        self._opens_window, self._rounds, self._batches, self._is_weighed = opens_window, rounds, batches, False
        self._factor = 0.0 if self.is_stand_in else 1.0
        if not self.round_has_stand_ins:
            self._unused.clear()
        with ExitStack() as hooks:
            if self._parallel.loop.is_manual():
                if self.count and (sync := self._parallel.bucketed) and sync.comm.size > 1:
                    hooks.enter_context(weighing_assigned(sync, self._factor * self._correction()))
                self._factor *= self._correction()
                if self._factor != 1:
                    hooks.enter_context(changing_gradients(self._accumulators(), self._weigh_bare_pass))
            yield

    def end_forward(self) -> None:
        """Not for a manual loop, whose batches count within their own round."""
        parallel, correction = self._parallel, self._correction()
        if correction == 1 or parallel.options.invariant:
            return
        self._factor = 0.0 if self.is_stand_in else correction
        if not (self._opens_window or self._is_weighed):  # an optimizer may evaluate its closure again
            self._is_weighed = True
            self._scale_gradients(correction)

    def backward(self, loss: Tensor, run: Backward) -> None:
        """``run`` is given the weighted loss."""
        self._in_backward = True
        try:
            with self._without_own_gradient(loss) if self.is_stand_in else ExitStack():
                self._run(loss, run)
        finally:
            self._in_backward = False
        # Here only the finished sum is the same on every world size.
        if self._parallel.options.invariant and (correction := self._correction()) != 1:
            self._scale_gradients(correction)

    def weighted(self, loss: Tensor) -> Tensor:
        factor = self._factor
        if isinstance(factor, Tensor):
            return loss * factor.to(loss)
        return loss if factor == 1 else loss * factor

    def if_counted(self, value: Tensor) -> Tensor:
        """``value``, or zeros if the present batch has weight zero."""
        return torch.zeros_like(value) if self.is_stand_in else value

    def is_empty(self, optimizer: Optimizer) -> bool:
        """Once the gradients are averaged: whether the step must be left out. All ranks get one answer."""
        return self.count == 0

    def end_step(self, optimizer: Optimizer) -> None:
        """After the update, or in its place."""

    def end(self) -> None:
        """Training has ended in good order."""

    def _run(self, loss: Tensor, run: Backward) -> None:
        """torch's wrapper gives zeros, and so weight decay, to a parameter that only a stand-in has used."""
        sync, wrapper = self._parallel.sync, self._parallel.wrapper
        if not (self.round_has_stand_ins and wrapper is not None and wrapper.find_unused_parameters):
            run(self.weighted(loss))
            return
        params = [param for param in wrapper.parameters() if param.requires_grad]
        self._unused.update(param for param in params if param.grad is None)
        counts = not self.is_stand_in or last_own_nodes(loss)  # a collective brings it the others' gradients
        with ExitStack() as hooks:
            for param in params if counts else ():
                hooks.enter_context(param.register_post_accumulate_grad_hook(self._unused.discard))
            run(self.weighted(loss))
        if not sync.ends_in_local_pass:
            used = sync.control.any_of("parameters in use", [param not in self._unused for param in params])
            for param, is_used in zip(params, used, strict=True):
                if not is_used:
                    param.grad = None
            self._unused.clear()

    def _correction(self) -> float:
        return self._batches / self.count if self.count and not self._parallel.sync.accumulating else 1.0

    def _parameters(self) -> list[Tensor]:
        return list(trained_parameters(self._parallel.module, self._parallel.optimizers))

    def _accumulators(self) -> list[Any]:
        return accumulators([param for param in self._parameters() if param.requires_grad])

    def _weigh_bare_pass(self, gradient: Tensor) -> Tensor:
        """User code has called ``loss.backward()`` itself."""
        return gradient if self._in_backward else self.if_counted(gradient) * self._factor

    def _without_own_gradient(self, loss: Tensor) -> ExitStack:
        """Zero times an inf is NaN, and a gradient of zeros would still bring weight decay to an unused parameter."""
        parallel, sync = self._parallel, self._parallel.bucketed
        is_read = parallel.sync.accumulating and parallel.loop.reads_each_pass
        hooks = ExitStack()
        hooks.enter_context(changing_gradients(last_own_nodes(loss), finite_part, leaving=True))
        # Here user code may expect a gradient that no other rank would bring.
        if sync is None or sync.comm.size == 1 or is_read or self.count == 0:
            hooks.enter_context(changing_gradients(self._accumulators(), finite_part))
            return hooks
        others = sync.reducer.others
        before = others.count()

        def from_other_ranks(gradient: Tensor) -> Tensor | None:
            return None if others.count() == before else finite_part(gradient)

        for node in self._accumulators():
            is_watched = len(node.variable._post_accumulate_grad_hooks or ()) > 1  # one is the reducer's
            hooks.enter_context(changing_gradients([node], finite_part if is_watched else from_other_ranks))
        return hooks

    @torch.no_grad()
    def _scale_gradients(self, factor: Factor) -> None:
        """All that has accumulated in the step so far, wherever it lies."""
        sync = self._parallel.bucketed
        gradients = [param.grad for param in self._parameters()]
        held = [gradient for gradient in gradients if gradient is not None and not isinstance(gradient, Placeholder)]
        held += sync.reducer.grads.held() if sync else []
        for device, dtype in {(tensor.device, tensor.dtype) for tensor in held}:
            alike = [tensor for tensor in held if tensor.dtype == dtype and tensor.device == device]
            torch._foreach_mul_(alike, factor.to(device, dtype) if isinstance(factor, Tensor) else factor)


@contextmanager
def changing_gradients(
    nodes: list[Any], change: Callable[[Tensor], Tensor | None], leaving: bool = False
) -> Iterator[None]:
    """Pass each gradient that reaches one of autograd's ``nodes``, or is ``leaving`` it, through ``change``."""

    def hook(gradients: tuple[Tensor | None, ...], *_: Any) -> tuple[Tensor | None, ...]:
        return tuple(None if gradient is None else change(gradient) for gradient in gradients)

    handles = [node.register_hook(hook) if leaving else node.register_prehook(hook) for node in nodes]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


def finite_part(gradient: Tensor) -> Tensor:
    return (gradient.coalesce() if gradient.is_sparse else gradient).nan_to_num(0, 0, 0)

"""Looks into the autograd graph, and runs code around a backward pass that somebody else starts."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.autograd import Variable


def nodes_of(loss: Tensor | None) -> Iterator[Any]:
    """Each node of ``loss``'s graph, once."""
    stack: list[Any] = [] if loss is None or loss.grad_fn is None else [loss.grad_fn]
    seen = set(stack)
    while stack:
        node = stack.pop()
        yield node
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                stack.append(child)


def arrival_order(params: Sequence[Tensor], loss: Tensor | None) -> list[int]:
    """Indices into ``params``, earliest first. Those that ``loss`` does not show come last, in reverse.

    Autograd runs the newest nodes first, so a gradient is complete once the oldest node that feeds it has run.
    """
    oldest_feeder: dict[Tensor, int] = {}
    for node in nodes_of(loss):
        if type(node).__name__ == "CheckpointFunctionBackward":  # reentrant: it hides the layers inside it
            return list(reversed(range(len(params))))
        age = node._sequence_nr()
        for child, _ in node.next_functions:
            if type(child).__name__ == "AccumulateGrad":
                oldest_feeder[child.variable] = min(age, oldest_feeder.get(child.variable, age))
    return sorted(range(len(params)), key=lambda i: (oldest_feeder.get(params[i], -1), i), reverse=True)


@contextmanager
def around_each_backward(loss: Tensor, start: Callable[[], None], finish: Callable[[], None]) -> Iterator[None]:
    """Call ``start`` as a pass leaves ``loss``, and ``finish`` before that pass returns. With no pass, at the end."""
    passes: list[None] = []

    def on_pass(_gradient: Tensor) -> None:
        passes.append(None)
        start()
        Variable._execution_engine.queue_callback(finish)

    hook = loss.register_hook(on_pass) if loss.requires_grad else None
    try:
        yield
    finally:
        if hook is not None:
            hook.remove()
    if not passes:
        start()
        finish()

"""Predicts, from the autograd graph, the order in which gradients will arrive."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor


def arrival_order(params: Sequence[Tensor], loss: Tensor | None) -> list[int]:
    """Indices into ``params``, earliest first. Those that ``loss`` does not show come last, in reverse.

    Autograd runs the newest nodes first, so a gradient is complete once the oldest node that feeds it has run.
    """
    oldest_feeder: dict[Tensor, int] = {}
    stack: list[Any] = [] if loss is None or loss.grad_fn is None else [loss.grad_fn]
    seen = set(stack)
    while stack:
        node = stack.pop()
        if type(node).__name__ == "CheckpointFunctionBackward":  # reentrant: it hides the layers inside it
            return list(reversed(range(len(params))))
        age = node._sequence_nr()
        for child, _ in node.next_functions:
            if type(child).__name__ == "AccumulateGrad":
                oldest_feeder[child.variable] = min(age, oldest_feeder.get(child.variable, age))
            elif child is not None and child not in seen:
                seen.add(child)
                stack.append(child)
    return sorted(range(len(params)), key=lambda i: (oldest_feeder.get(params[i], -1), i), reverse=True)

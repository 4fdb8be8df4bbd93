"""Looks into the autograd graph, and runs code around a backward pass that somebody else starts."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function, Variable


class _Join(Function):
    @staticmethod
    def forward(_context: Any, *_params: Tensor) -> Tensor:
        return torch.empty(0, dtype=torch.float32, device="cpu")


def accumulators(params: Sequence[Tensor]) -> list[Any]:
    """The node that adds to each trainable leaf's ``grad``. It lasts only while something holds it."""
    with torch.inference_mode(False), torch.enable_grad():
        joined = _Join.apply(*params)  # one graph for all is seven times faster than get_gradient_edge
    return [node for node, _ in joined.grad_fn.next_functions] if params else []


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


def leaves_of(loss: Tensor | None) -> list[Tensor] | None:
    """The tensors that get a gradient from ``loss``, or None if the graph is known to hide some."""
    leaves = []
    for node in nodes_of(loss):
        if (name := type(node).__name__) == "AccumulateGrad":
            leaves.append(node.variable)
        elif name == "CheckpointFunctionBackward":
            return None
    return leaves


def fed_once(params: Sequence[Tensor], loss: Tensor) -> list[Tensor]:
    """Those whose gradient reaches them over a single edge of ``loss``'s graph, as far as that is known."""
    trainable = [param for param in params if param.requires_grad]
    nodes = accumulators(trainable)
    edges = dict.fromkeys(nodes, 0)
    for node in nodes_of(loss):
        if type(node).__name__ == "CheckpointFunctionBackward":
            return []
        for child, _ in node.next_functions:
            if child in edges:
                edges[child] += 1
    return [param for param, node in zip(trainable, nodes, strict=True) if edges[node] == 1]


def hooks_after(node: Any) -> Any:
    """The live table of ``node.register_hook``. torch shows it only to those who register one."""
    with node.register_hook(lambda *_: None) as handle:
        return handle.hooks_dict_ref()


def arrival_order(params: Sequence[Tensor], loss: Tensor | None) -> list[int]:
    """Indices into ``params``, earliest first. Those that ``loss`` does not show come last, in reverse.

    Autograd runs the newest nodes first, so a gradient is complete once the oldest node that feeds it has run.
    """
    backwards = range(len(params) - 1, -1, -1)
    oldest_feeder: dict[int, int] = {}
    for node in nodes_of(loss):
        if type(node).__name__ == "CheckpointFunctionBackward":  # reentrant: it hides the layers inside it
            return list(backwards)
        for child, _ in node.next_functions:
            if type(child).__name__ == "AccumulateGrad":
                key, age = id(child.variable), node._sequence_nr()
                if age <= oldest_feeder.get(key, age):
                    oldest_feeder[key] = age
    return sorted(backwards, key=[-oldest_feeder.get(id(param), -1) for param in params].__getitem__)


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

"""Runs code around a backward pass that somebody else starts."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor
from torch.autograd import Variable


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

"""Gives a batch's weight to gradients that user code assigns to ``.grad``, as from ``torch.autograd.grad``."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from lightning_coll.engines.parallel.bucketed_sync import BucketedSync


@contextmanager
def weighing_assigned(sync: BucketedSync, factor: float) -> Iterator[None]:
    """Encloses a batch of a manual loop, on all ranks. The mean of the ranks' ``factor`` is 1.

    So whatever part of a gradient is the same on all ranks comes through unchanged, and need not be told from the rest.
    """
    reducer = sync.reducer

    @torch.no_grad()
    def weigh() -> None:
        if sync.control.all_max("weight of assigned gradients", [not reducer.is_settled])[0]:
            return  # they come from a backward pass, which was weighed
        for param in reducer.names:
            if param.grad is not None:
                param.grad = param.grad * factor if factor else None

    _average_own(sync, since=reducer.rounds_at_batches[0])  # earlier batches must not get this one's weight
    reducer.before_settle, rounds = weigh, reducer.rounds
    try:
        yield
        _average_own(sync, since=rounds)  # nor may this one's wait for a later step without it
    finally:
        reducer.before_settle = None


def _average_own(sync: BucketedSync, since: int) -> None:
    """Average what user code has assigned, or may have added in place since the reducer's round ``since``."""
    reducer = sync.reducer
    may_be_edited = reducer.rounds == since and any(param.grad is not None for param in reducer.names)
    has_own = reducer.is_settled and (may_be_edited or reducer.holds_assigned_gradients())
    if sync.control.all_max("assigned gradients", [has_own])[0]:
        reducer.settle()
        for param in reducer.names:  # they still count as assigned, so what is added to them is averaged too
            param.grad = None if param.grad is None else param.grad.clone()

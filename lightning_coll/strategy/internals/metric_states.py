"""torchmetrics' own exchange, which assumes that all ranks have seen equally many samples, and at least one.

It gathers a list state element by element, so lists of different lengths hang it, and an empty one has the wrong
shape and dtype. We pad the lists before the exchange and drop the padding after it.
"""

import weakref
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat

from lightning_coll.comm.groups import groups

_DEPTH, _BREADTH = 2, 64
"""How far to look into plain containers, which may as well hold an epoch's outputs."""


def metrics_of(owners: Iterable[object]) -> Iterator[Metric]:
    """The torchmetrics objects in these modules and in these objects' attributes, plain containers included."""
    for owner in owners:
        attributes = (value for name, value in vars(owner).items() if name != "_modules")
        for candidate in (owner, *attributes):
            yield from _metrics_in(candidate, _DEPTH)


def _metrics_in(candidate: object, depth: int) -> Iterator[Metric]:
    if isinstance(candidate, nn.Module):
        yield from (module for module in candidate.modules() if isinstance(module, Metric))
    elif depth and isinstance(candidate, dict | list | tuple):
        for item in islice(candidate.values() if isinstance(candidate, dict) else candidate, _BREADTH):
            yield from _metrics_in(item, depth - 1)


def forget_result(metric: Metric) -> None:
    """Drop the cached result: a rank that kept it would answer at once, and leave the others waiting."""
    for part in metrics_of([metric]):
        part._computed = None


class UnevenStates:
    """Gives metrics our exchange until ``undo``. Unlike ``Patches``, it lets go of those that the user replaces."""

    def __init__(self) -> None:
        self._metrics: list[weakref.ref[Metric]] = []

    def allow(self, metric: Metric) -> None:
        if not isinstance(metric._sync_dist, _UnevenSync):
            vars(metric)["_sync_dist"] = _UnevenSync(metric)
            self._metrics.append(weakref.ref(metric))

    def undo(self) -> None:
        while self._metrics:
            if (metric := self._metrics.pop()()) is not None:
                vars(metric).pop("_sync_dist", None)


class _ListState(NamedTuple):
    length: int
    shape: tuple[int, ...] | None
    """Of its first element, if that is a tensor."""
    dtype: torch.dtype | None


class _UnevenSync:
    def __init__(self, metric: Metric) -> None:
        self._metric = metric

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._metric, "_sync_dist")  # a copy of the metric gets its class's method back

    @torch.compiler.disable
    def __call__(self, dist_sync_fn: Any, process_group: Any = None) -> None:
        metric = self._metric
        if (process_group or metric.process_group) is not None:
            return type(metric)._sync_dist(metric, dist_sync_fn, process_group)
        # torchmetrics has put the rank's own states aside, and restores them after computing.
        lists = {name: state for name, state in metric.metric_state.items() if isinstance(state, list)}
        joined = {name for name in lists if metric._reductions[name] is dim_zero_cat}
        lists |= {name: [dim_zero_cat(lists[name])] for name in joined if lists[name]}
        control, call = groups.resolve(None).control, f"{type(metric).__name__}.compute()"
        if not lists:
            control.vote(call)
        by_rank = control.gather(call, {name: _describe(state) for name, state in lists.items()}) if lists else []
        seen = {name: [states[name] for states in by_rank] for name in lists}
        for name, state in lists.items():
            longest = max(seen[name], key=lambda other: other.length)
            setattr(metric, name, state + [_padding(longest, metric.device)] * (longest.length - len(state)))
        type(metric)._sync_dist(metric, dist_sync_fn, process_group)
        for name in lists:
            if metric._reductions[name] is None:
                setattr(metric, name, _without_padding(getattr(metric, name), [other.length for other in seen[name]]))


def _describe(state: list[Any]) -> _ListState:
    if state and isinstance(state[0], Tensor):
        return _ListState(len(state), tuple(state[0].shape), state[0].dtype)
    return _ListState(len(state), None, None)


def _padding(like: _ListState, device: torch.device) -> Tensor | None:
    if like.shape is None:
        return None
    return torch.zeros((0, *like.shape[1:]) if like.shape else (), dtype=like.dtype, device=device)


def _without_padding(gathered: list[Any], lengths: list[int]) -> list[Any]:
    """A gathered list holds every rank's first element, then every rank's second, and so on."""
    ranks = len(lengths)
    if len(gathered) != ranks * max(lengths):  # torchmetrics leaves what is no tensor where it is
        return [item for item in gathered if item is not None]
    return [item for position, item in enumerate(gathered) if position // ranks < lengths[position % ranks]]

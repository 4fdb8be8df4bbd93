"""torchmetrics, where ranks have counted different numbers of samples.

A metric can live anywhere, and be computed after the run, so both changes here are made to the class.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_sum

from lightning_coll.engines.metrics.tensors import resolve_group
from lightning_coll.process.placement import joined
from lightning_coll.process.versions import metric_state

_stock_sync = Metric._sync_dist
_synced: "weakref.WeakValueDictionary[int, Metric]" = weakref.WeakValueDictionary()
_before_repeat: dict[int, "_Snapshot"] = {}


def forget_result(metric: Metric) -> None:
    """Drop the cached result: a rank that kept it would answer at once, and leave the others waiting."""
    for child in metric.modules():
        if isinstance(child, Metric):
            child._computed = None


def forget_results() -> None:
    """As `forget_result`, for every metric that has been computed over ranks."""
    for metric in list(_synced.values()):
        forget_result(metric)


# Leaving out a repeated batch


@contextmanager
def updates_undone(module: nn.Module) -> Iterator[None]:
    """Metrics work as usual inside the block, and afterwards hold nothing of what they were given in it."""
    try:
        with _noting(module, _before_repeat):
            yield
    finally:
        while _before_repeat:  # the earliest last: a collection's metrics share their states
            _before_repeat.popitem()[1].leave_out()


@contextmanager
def updates_undone_on_error(module: nn.Module) -> Iterator[None]:
    """If the block raises, even within a metric, all are as they were before it."""
    try:
        with _noting(module, {}) as snapshots:
            yield
    except Exception:
        for snapshot in reversed(snapshots.values()):
            snapshot.roll_back()
        raise


@contextmanager
def updates_halved(module: nn.Module) -> Iterator[None]:
    """The block's batch holds its samples twice. States that are sums or lists count them once."""
    with _noting(module, {}) as snapshots:
        yield
    for snapshot in snapshots.values():
        snapshot.halve()


@contextmanager
def _noting(module: nn.Module, snapshots: dict[int, "_Snapshot"]) -> Iterator[dict[int, "_Snapshot"]]:
    """Take a snapshot of each metric, wherever it lives, before the block changes it."""
    stock = Metric.__setattr__

    @torch.compiler.disable
    def noting(metric: Metric, name: str, value: Any) -> None:
        # ``update``, ``forward`` and ``reset`` all set an attribute before they touch a state.
        if id(metric) not in snapshots and vars(metric).get("_defaults") and name in vars(metric):
            snapshots[id(metric)] = _Snapshot(metric)
        stock(metric, name, value)

    # Compiled code may pass by ``noting``.
    snapshots.update({id(part): _Snapshot(part) for part in module.modules() if isinstance(part, Metric)})
    Metric.__setattr__ = noting  # type: ignore[method-assign]
    try:
        yield snapshots
    finally:
        Metric.__setattr__ = stock  # type: ignore[method-assign]


class _Snapshot:
    def __init__(self, metric: Metric) -> None:
        self._metric = metric
        self._attributes = dict(vars(metric))
        self._states = metric_state(metric)
        self.contents = {name: _copy(state) for name, state in self._states.items()}

    def leave_out(self) -> None:
        metric, updates = self._metric, self._attributes["_update_count"]
        if metric._update_count < updates:  # the batch has reset it
            metric.reset()
        elif updates or metric.sync_on_compute:  # else it would have nothing to compute from
            self._refill()
            counters = {name: value for name, value in self._attributes.items() if type(value) is int}
            vars(metric).update(self._states, **counters)
            if not metric.sync_on_compute:  # a result over ranks has left the batch out already
                metric._computed = None

    def roll_back(self) -> None:
        self._refill()
        vars(self._metric).update(self._attributes)

    @torch.no_grad()
    def halve(self) -> None:
        metric = self._metric
        updates = metric._update_count - self._attributes["_update_count"]
        for name, before in self.contents.items() if updates > 0 else ():
            state = getattr(metric, name)
            if isinstance(state, list):
                new = state[len(before) :]
                halves = [_first_half(item) for item in new] if len(new) == updates else _first_half(new)
                setattr(metric, name, state[: len(before)] + halves)
            elif metric._reductions[name] is dim_zero_sum:
                gain = state - before
                setattr(metric, name, state - (gain / 2 if gain.is_floating_point() else gain // 2))

    @torch.no_grad()
    def _refill(self) -> None:
        """In place, as other metrics may share the states. One that has changed its shape gets a new tensor."""
        for name, state in self._states.items():
            before = self.contents[name]
            if isinstance(state, list):
                state[:] = before
            elif isinstance(state, Tensor) and state.shape != before.shape:
                self._states[name] = self._attributes[name] = before
            elif isinstance(state, Tensor) and (torch.is_inference_mode_enabled() or not state.is_inference()):
                state.copy_(before)


def _first_half(rows: Any) -> Any:
    is_even = (isinstance(rows, list) or getattr(rows, "ndim", 0) > 0) and len(rows) % 2 == 0
    return rows[: len(rows) // 2] if is_even else rows


def _copy(state: Any) -> Any:
    return state.clone() if isinstance(state, Tensor) else list(state) if isinstance(state, list) else state


# Exchanging states that differ in length or shape


def allow_uneven_states() -> None:
    """Replace torchmetrics' exchange, for the rest of the process.

    That gathers a list state element by element, so lists of different lengths hang it, and an empty one has the wrong
    shape and dtype. We pad the lists before the exchange and drop the padding after it. A tensor state may differ too:
    in length if updates append to it, and in shape or dtype on a rank that has had no update.
    """
    Metric._sync_dist = _sync_uneven  # type: ignore[method-assign]


class _Layout(NamedTuple):
    length: int
    shape: tuple[int, ...] | None
    """Of its first element, if that is a tensor."""
    dtype: torch.dtype | None


@torch.compiler.disable
def _sync_uneven(metric: Metric, dist_sync_fn: Any, process_group: Any = None) -> None:
    if joined.barrier is None and torch.distributed.is_initialized():  # another strategy has connected these ranks
        return _stock_sync(metric, dist_sync_fn, process_group)
    # torchmetrics has put the rank's own states aside, and restores them after computing.
    _synced[id(metric)] = metric
    if id(metric) in _before_repeat and metric._should_unsync:  # else this is ``forward``, on the batch alone
        vars(metric).update(_before_repeat[id(metric)].contents)
    lists = {name: state for name, state in metric_state(metric).items() if isinstance(state, list)}
    to_join = {name for name in lists if metric._reductions[name] is dim_zero_cat}
    lists |= {name: [dim_zero_cat(lists[name])] for name in to_join if lists[name]}
    group, call = process_group or metric.process_group, f"{type(metric).__name__}.compute()"
    if group is not None and not isinstance(group, torch.distributed.ProcessGroup):
        return _stock_sync(metric, dist_sync_fn, process_group)  # only the user's ``dist_sync_fn`` knows what it is
    tensors = {name: state for name, state in metric_state(metric).items() if isinstance(state, Tensor)}
    as_lists = lists | {name: [state] if state.numel() else [] for name, state in tensors.items()}
    own = {name: _describe(state) for name, state in as_lists.items()}
    by_rank = resolve_group(group).control.gather(call, own)
    seen = {name: [states[name] for states in by_rank] for name in own}
    for name, tensor in tensors.items():  # torchmetrics stacks these, so they must be alike
        unlike = [other for other in seen[name] if other != own[name]]
        if unlike and metric._reductions[name] is dim_zero_cat:
            lists[name] = as_lists[name]
        elif unlike and tensor.numel() and _is_default(tensor, metric._defaults[name]):
            setattr(metric, name, _default_like(tensor, unlike[0]))
    for name, state in lists.items():
        longest = max(seen[name], key=lambda other: other.length)
        setattr(metric, name, state + [_padding(longest, metric.device)] * (longest.length - len(state)))
    _stock_sync(metric, dist_sync_fn, process_group)
    for name in lists:
        if metric._reductions[name] is None:
            setattr(metric, name, _without_padding(getattr(metric, name), [other.length for other in seen[name]]))


def _describe(state: list[Any]) -> _Layout:
    if state and isinstance(state[0], Tensor):
        return _Layout(len(state), tuple(state[0].shape), state[0].dtype)
    return _Layout(len(state), None, None)


def _is_default(state: Tensor, default: Any) -> bool:
    return state.dtype == default.dtype and state.equal(default.to(state.device))


def _default_like(default: Tensor, like: _Layout) -> Tensor:
    assert like.shape is not None
    return (default.reshape(()) if default.numel() == 1 else default).to(dtype=like.dtype).expand(like.shape)


def _padding(like: _Layout, device: torch.device) -> Tensor | None:
    if like.shape is None:
        return None
    return torch.zeros((0, *like.shape[1:]) if like.shape else (), dtype=like.dtype, device=device)


def _without_padding(gathered: list[Any], lengths: list[int]) -> list[Any]:
    """A gathered list holds every rank's first element, then every rank's second, and so on."""
    ranks = len(lengths)
    if len(gathered) != ranks * max(lengths):  # torchmetrics leaves what is no tensor where it is
        return [item for item in gathered if item is not None]
    return [item for position, item in enumerate(gathered) if position // ranks < lengths[position % ranks]]

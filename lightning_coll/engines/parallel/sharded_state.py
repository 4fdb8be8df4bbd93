"""Turns an optimizer's whole state into this rank's share, and back.

A rank holds the state of the parameters it owns. Where it owns part of one, per-element state is a 1-D piece in the
parameter's memory order. Only a parameter of more than 64 elements is ever cut, so a tensor of its shape cannot be
mistaken for a scalar such as ``step``.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from multiprocessing.context import get_spawning_popen
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from lightning_coll.comm.calls import waiting
from lightning_coll.comm.control import ControlChannel
from lightning_coll.comm.groups import groups
from lightning_coll.engines.parallel.all_ranks import all_come, meet_to_read
from lightning_coll.engines.parallel.buckets import Bucket, Buckets
from lightning_coll.engines.parallel.replicas import to_host
from lightning_coll.engines.parallel.state_dtypes import by_key
from lightning_coll.errors import CollError
from lightning_coll.process.call_site import user_line
from lightning_coll.process.logs import get_logger
from lightning_coll.ranks import get_global_rank

log = get_logger(__name__)

_CALL = "gather of optimizer state"
_reported: set[str | None] = set()


class StateGuard(MutableMapping):
    """A sharded optimizer's ``state`` between its steps: a mapping that is whole by the time it is used.

    While ``buckets`` is set, ``held`` is this rank's share, and any use gathers the rest first.
    """

    def __init__(self, held: dict[Any, Any]) -> None:
        self.held = held
        self.buckets: Buckets | None = None
        self.may_be_alone: Callable[[], bool] = lambda: True
        """Whether nothing says that the other ranks are still in step, as after ``fit`` or an exception."""

    def whole(self) -> dict[Any, Any]:
        if self.buckets is not None:
            _make_whole(self)
        return self.held

    def __getitem__(self, key: Any) -> Any:
        return self.whole()[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.whole()[key] = value

    def __delitem__(self, key: Any) -> None:
        del self.whole()[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.whole())

    def __len__(self) -> int:
        return len(self.whole())

    # The inherited forms of these would have the defaultdict make an entry.

    def __contains__(self, key: Any) -> bool:
        return key in self.whole()

    def get(self, key: Any, default: Any = None) -> Any:
        return self.whole().get(key, default)

    def pop(self, key: Any, *default: Any) -> Any:
        return self.whole().pop(key, *default)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        return self.whole().setdefault(key, default)

    def copy(self) -> dict[Any, Any]:
        return self.whole().copy()

    def clear(self) -> None:
        self.held.clear()  # needs no values

    def __repr__(self) -> str:
        return repr(self.held) if self.buckets is None else "<sharded optimizer state>"

    def __reduce__(self) -> tuple:
        """A copy is a plain, whole one. A loader's worker, to which one rank alone sends the Trainer, gets none."""
        entries = {} if self.buckets is not None and get_spawning_popen() else self.whole()
        return defaultdict, (dict,), None, None, iter(entries.items())


def guard_of(optimizer: Optimizer) -> StateGuard:
    """Guard ``optimizer.state``. A plain one, as ``load_state_dict`` leaves it, is whole.

    The guard outlives the run: a checkpoint may be saved after fit, and a later fit may get the same optimizer.
    """
    state: Any = optimizer.state
    if not isinstance(state, StateGuard):
        optimizer.state = state = StateGuard(state)  # type: ignore[assignment]
    return state


def is_sharded(optimizer: Optimizer) -> bool:
    state = getattr(optimizer, "state", None)
    return isinstance(state, StateGuard) and state.buckets is not None


@contextmanager
def own_shares(optimizers: Iterable[Optimizer]) -> Iterator[None]:
    """In this block ``optimizer.state`` is what this rank holds."""
    cuts = [(guard_of(optimizer), guard_of(optimizer).buckets) for optimizer in optimizers if is_sharded(optimizer)]
    for guard, _ in cuts:
        guard.buckets = None
    try:
        yield
    finally:
        for guard, buckets in cuts:
            guard.buckets = buckets


def shard_state(optimizer: Optimizer, buckets: Buckets) -> None:
    """Drop what other ranks own of any state that is still whole, such as Adagrad's first sums."""
    guard = guard_of(optimizer)
    guard.buckets = buckets
    for param in [param for param in guard.held if param in buckets.places]:
        if share := _share(guard.held.pop(param), *buckets.places[param]):
            guard.held[param] = share


def load_shares(optimizer: Optimizer, whole: Mapping[str, Any], buckets: Buckets) -> None:
    """Load an ordinary state dict, cut along ``buckets`` first so that the rest never reaches the device."""
    state = dict(whole["state"])
    for key, param in by_key(optimizer, whole).items():  # if the groups do not match, load_state_dict says so
        entry = state.pop(key) if key in state and param in buckets.places else None
        if entry and (share := _share(entry, *buckets.places[param])):
            state[key] = share
    optimizer.load_state_dict({**whole, "state": state})
    guard_of(optimizer).buckets = buckets


def fresh_tensor(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


def gather_state(optimizer: Optimizer, control: ControlChannel, empty: Callable[..., Tensor]) -> dict[str, Any]:
    """The ordinary state dict, in host memory of the first rank; the others get no ``state``. Collective.

    ``empty(shape, strides, dtype)`` provides that memory.
    """
    buckets = guard_of(optimizer).buckets
    assert buckets is not None
    shard_state(optimizer, buckets)  # a parameter may have got its bucket since the last step
    with own_shares([optimizer]):
        local = optimizer.state_dict()
    places = {key: buckets.places[param] for key, param in by_key(optimizer, local).items() if param in buckets.places}
    state = _gather({key: entry for key, entry in local["state"].items() if key in places}, places, control, empty)
    if buckets.rank == 0:
        state |= {key: to_host(entry) for key, entry in local["state"].items() if key not in places}
    return {**local, "state": dict(sorted(state.items()))}


@torch.inference_mode(False)
def _make_whole(guard: StateGuard) -> None:
    """Give every rank all of the state, until the next step. Collective."""
    assert guard.buckets is not None
    control, line = groups.world.control, user_line()
    if len(control.ranks) != guard.buckets.world or (guard.may_be_alone() and not all_come(control, _CALL)):
        raise CollError(
            f"Rank {get_global_rank()}: {line or 'this code'} uses the optimizer's state, which is sharded, and the "
            "other ranks have not come to gather it. Do that on every rank, as in `state = optimizer.state_dict()` "
            "before `if trainer.is_global_zero`, or call trainer.save_checkpoint on every rank."
        )
    meet_to_read(control, "optimizer state", "use grad_sync='all_reduce'")
    if line not in _reported and guard.buckets.rank == 0:
        _reported.add(line)
        log.info("Optimizer state is gathered for %s. Each rank holds it all until the next step.", line or "a read")
    params, places = list(guard.buckets.places), dict(enumerate(guard.buckets.places.values()))
    own = {key: _share(guard.held[param], *places[key]) for key, param in enumerate(params) if param in guard.held}
    own = {key: entry for key, entry in own.items() if entry}
    # An optimizer keeps some scalars, such as a step count, on the host.
    on_host = {(key, name) for key, entry in own.items() for name, v in entry.items() if getattr(v, "is_cpu", True)}
    on_host = on_host.union(*control.gather(_CALL, on_host))
    whole = control.broadcast(_CALL, _gather(own, places, control, fresh_tensor), control.ranks[0])
    for key, entry in sorted(whole.items()):
        guard.held[params[key]] = {
            name: value if (key, name) in on_host else value.to(params[key].device) for name, value in entry.items()
        }
    guard.buckets = None


def _gather(
    own: Mapping[int, Mapping[str, Any]],
    places: Mapping[int, tuple[Bucket, int]],
    control: ControlChannel,
    empty: Callable[..., Tensor],
) -> dict[int, Any]:
    """The whole entries on the first rank, and none on the others."""
    outlines = control.gather(_CALL, {key: {n: _outline(v) for n, v in entry.items()} for key, entry in own.items()})
    if get_global_rank() != control.ranks[0]:
        for key, entry in sorted(own.items()):
            bucket, i = places[key]
            with waiting(_CALL, control.ranks):
                for value in filter(_is_elementwise, entry.values()):
                    dist.send(_bytes(bucket.in_memory_order(i, value).cpu()), control.ranks[0], control.process_group)
        return {}

    state: dict[int, Any] = defaultdict(dict)
    for rank, outline in enumerate(outlines):
        for key, entry in sorted(outline.items()):
            (bucket, i), whole = places[key], state[key]
            for name, (is_elementwise, value) in entry.items():
                if not is_elementwise:
                    whole.setdefault(name, _from_outline(value))
                    continue
                if name not in whole:
                    whole[name] = empty(bucket.shapes[i], bucket.strides[i], value)
                owned = bucket.layout.owned(i, rank)
                target = bucket.in_memory_order(i, whole[name])[owned.start : owned.stop]
                if rank == 0:
                    target.copy_(bucket.in_memory_order(i, own[key][name]))
                else:
                    with waiting(_CALL, control.ranks):
                        dist.recv(_bytes(target), control.ranks[rank], control.process_group)
    return dict(state)


def _share(entry: Mapping[str, Any], bucket: Bucket, i: int) -> dict[str, Any]:
    owned = bucket.owned[i]
    if not owned:
        return {}
    share = dict(entry)
    for name, value in entry.items():
        if _is_elementwise(value) and value.shape == bucket.shapes[i]:
            flat = bucket.in_memory_order(i, value)
            share[name] = flat[owned.start : owned.stop].clone() if bucket.is_cut(i) else bucket.shaped(i, flat)
    return share


def _is_elementwise(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0


def _outline(value: Any) -> tuple[bool, Any]:
    """What the first rank must know before the data comes: a dtype, or a small value itself."""
    if _is_elementwise(value):
        return True, value.dtype
    # A number pickles a hundred times faster than a tensor.
    return False, (value.item(), value.dtype) if isinstance(value, Tensor) else (value, None)


def _from_outline(scalar: tuple[Any, torch.dtype | None]) -> Any:
    value, dtype = scalar
    return value if dtype is None else torch.tensor(value, dtype=dtype, device="cpu")


def _bytes(flat: Tensor) -> Tensor:
    return flat.view(torch.uint8)

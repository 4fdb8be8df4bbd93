"""Turns an optimizer's whole state into this rank's share, and back.

A rank holds the state of the parameters it owns. Where it owns part of one, per-element state is a 1-D piece in the
parameter's memory order. Only a parameter of more than 64 elements is ever cut, so a tensor of its shape cannot be
mistaken for a scalar such as ``step``. Under an optimizer that needs whole tensors, no entry is cut.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from multiprocessing.context import get_spawning_popen
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from lightning_coll.comm.control import ControlChannel
from lightning_coll.comm.groups import groups
from lightning_coll.engines.parallel import owner_gather, state_gather, wrappers
from lightning_coll.engines.parallel.all_ranks import all_come, meet_to_read
from lightning_coll.engines.parallel.buckets import Bucket, Buckets
from lightning_coll.engines.parallel.replicas import parameters_of, to_host
from lightning_coll.engines.parallel.state_dtypes import by_key
from lightning_coll.errors import CollError, ConfigError
from lightning_coll.process.call_site import user_line
from lightning_coll.process.logs import get_logger
from lightning_coll.ranks import get_global_rank

log = get_logger(__name__)

_reported: set[str | None] = set()


class StateGuard(MutableMapping):
    """A sharded optimizer's ``state`` between its steps: a mapping that is whole by the time it is used.

    While ``buckets`` is set, ``held`` is this rank's share, and any use gathers the rest first.
    """

    def __init__(self, held: dict[Any, Any]) -> None:
        self.held = held
        self.buckets: Buckets | None = None
        self.owners: Mapping[Tensor, int] | None = None
        """Each parameter's rank, if the optimizer needs whole tensors."""
        self.order: list[Tensor] = []
        """The optimizer's parameters, in whose order a whole state lists its entries on every rank."""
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


def unguard(optimizer: Optimizer) -> None:
    """Leave it a plain, whole state. Collective if it is sharded."""
    for part in wrappers.parts_of(optimizer):
        if isinstance(state := getattr(part, "state", None), StateGuard):
            part.state = state.whole()  # type: ignore[assignment]


def is_sharded(optimizer: Optimizer) -> bool:
    return bool(sharded_guards(optimizer))


def sharded_guards(optimizer: Optimizer) -> list[StateGuard]:
    """Those that hold only a share: its own, or those of the optimizers that it wraps."""
    states = [getattr(part, "state", None) for part in wrappers.parts_of(optimizer)]
    return [state for state in states if isinstance(state, StateGuard) and state.buckets is not None]


@contextmanager
def own_shares(optimizers: Iterable[Optimizer]) -> Iterator[None]:
    """In this block ``optimizer.state`` is what this rank holds."""
    cuts = [(guard, guard.buckets) for optimizer in optimizers for guard in sharded_guards(optimizer)]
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
    guard.buckets, guard.owners = buckets, buckets.owners_of(optimizer)
    guard.order = parameters_of(optimizer)
    for param in [param for param in guard.held if param in buckets.places]:
        if share := _own_share(guard.held.pop(param), param, buckets, guard.owners):
            guard.held[param] = share


def check_joinable(optimizer: Optimizer, buckets: Buckets) -> None:
    """Refuse pieces that lie in a list or a stack: a checkpoint would take one rank's for the whole."""
    for bucket in buckets if guard_of(optimizer).owners is None else ():
        for i in filter(bucket.is_cut, range(len(bucket.params))):
            owned = bucket.owned[i]
            entry = guard_of(optimizer).held.get(bucket.params[i], {}) if 0 in owned else {}
            for name, value in entry.items():
                is_piece = isinstance(value, Tensor) and value.shape == (len(owned),)
                if not is_piece and any(isinstance(x, Tensor) and x.numel() >= len(owned) for x in tree_leaves(value)):
                    raise ConfigError(
                        f"Rank {get_global_rank()}: {type(optimizer).__name__} keeps several values per element under "
                        f"{name!r}, whose shards could not be joined for a checkpoint. Give each tensor a name of its "
                        "own in the state, or take the class out of elementwise_optimizers."
                    )


def load_shares(optimizer: Optimizer, whole: Mapping[str, Any], buckets: Buckets) -> None:
    """Load an ordinary state dict, cut along ``buckets`` first so that the rest never reaches the device."""
    state, owners = dict(whole["state"]), buckets.owners_of(optimizer)
    for key, param in by_key(optimizer, whole).items():  # if the groups do not match, load_state_dict says so
        entry = state.pop(key) if key in state and param in buckets.places else None
        if entry and (share := _own_share(entry, param, buckets, owners)):
            state[key] = share
    optimizer.load_state_dict({**whole, "state": state})
    guard = guard_of(optimizer)
    guard.buckets, guard.owners, guard.order = buckets, owners, parameters_of(optimizer)


def fresh_tensor(count: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(count, dtype=dtype, device="cpu")


def gather_state(optimizer: Optimizer, control: ControlChannel, empty: state_gather.Empty) -> dict[str, Any]:
    """The ordinary state dict, in host memory of the first rank; the others get no ``state``. Collective.

    ``empty(count, dtype)`` provides that memory, in tensors that each fill their storage.
    """
    return wrappers.call(optimizer, "state_dict", lambda part: _gather_state(part, control, empty))


def without_state(optimizer: Optimizer) -> dict[str, Any]:
    """What a rank can save of it alone."""
    with own_shares([optimizer]):
        return {**wrappers.call(optimizer, "state_dict", lambda part: {**part.state_dict(), "state": {}}), "state": {}}


def _gather_state(optimizer: Optimizer, control: ControlChannel, empty: state_gather.Empty) -> dict[str, Any]:
    if (buckets := guard_of(optimizer).buckets) is None:  # user code has read this part of a wrapper
        return to_host(optimizer.state_dict())
    shard_state(optimizer, buckets)  # a parameter may have got its bucket since the last step
    with own_shares([optimizer]):
        local = optimizer.state_dict()
    places = {key: buckets.places[param] for key, param in by_key(optimizer, local).items() if param in buckets.places}
    own = {key: entry for key, entry in local["state"].items() if key in places}
    if guard_of(optimizer).owners is None:
        state, _ = state_gather.gather(own, places, control, empty if buckets.rank == 0 else None)
    else:
        state = owner_gather.gather(own, control, empty if buckets.rank == 0 else None)
    if buckets.rank == 0:
        state |= {key: to_host(entry) for key, entry in local["state"].items() if key not in places}
    return {**local, "state": dict(sorted(state.items(), key=lambda item: (isinstance(item[0], str), item[0])))}


@torch.inference_mode(False)
def _make_whole(guard: StateGuard) -> None:
    """Give every rank all of the state, until the next step. Collective."""
    assert guard.buckets is not None
    control, line = groups.world.control, user_line()
    if len(control.ranks) != guard.buckets.world or (guard.may_be_alone() and not all_come(control, state_gather.CALL)):
        raise CollError(
            f"Rank {get_global_rank()}: {line or 'this code'} uses the optimizer's state, which is sharded, and the "
            "other ranks have not come to gather it. Do that on every rank, as in `state = optimizer.state_dict()` "
            "before `if trainer.is_global_zero`, or call trainer.save_checkpoint on every rank."
        )
    meet_to_read(control, "optimizer state", "use grad_sync='all_reduce'")
    if line not in _reported and guard.buckets.rank == 0:
        _reported.add(line)
        log.info("Optimizer state is gathered for %s. Each rank holds it all until the next step.", line or "a read")
    if guard.owners is None:
        _join_pieces(guard.held, guard.buckets, control)
    else:
        guard.held.update(owner_gather.others_entries(guard.held, guard.owners, control))
    guard.held.update({param: guard.held.pop(param) for param in guard.order if param in guard.held})
    guard.buckets = None


def _join_pieces(held: dict[Any, Any], buckets: Buckets, control: ControlChannel) -> None:
    params, places = list(buckets.places), dict(enumerate(buckets.places.values()))
    own = {key: _share(held[param], *places[key]) for key, param in enumerate(params) if param in held}
    own = {key: entry for key, entry in own.items() if entry}
    whole, outlines = state_gather.gather(own, places, control, fresh_tensor)
    for key, outline in outlines.items():
        entry, param = whole.pop(key), params[key]
        for field in outline:
            if isinstance(value := entry[field.name], Tensor):  # a copy, or a later share would keep its whole bucket
                entry[field.name] = value.to("cpu" if field.on_host else param.device, copy=True)
        held[param] = entry


def _own_share(entry: Any, param: Tensor, buckets: Buckets, owners: Mapping[Tensor, int] | None) -> Any:
    if owners is None:
        return _share(entry, *buckets.places[param])
    return entry if owners.get(param, buckets.rank) == buckets.rank else {}


def _share(entry: Mapping[str, Any], bucket: Bucket, i: int) -> dict[str, Any]:
    owned = bucket.owned[i]
    if not owned:
        return {}
    share, is_cut = dict(entry), bucket.is_cut(i)
    for name, value in entry.items():
        if not isinstance(value, Tensor) or not value.dim() or value.shape != bucket.shapes[i]:
            continue
        if is_cut:
            share[name] = bucket.in_memory_order(i, value)[owned.start : owned.stop].clone()
        elif value.stride() != bucket.strides[i]:
            share[name] = bucket.shaped(i, bucket.in_memory_order(i, value))
    return share
